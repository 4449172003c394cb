"""Looking at Python values, code and modules, and putting them back as they were."""
