"""Running a split across two machines."""
