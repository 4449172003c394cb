import pytest
import torch


@pytest.fixture(autouse=True)
def exact_cuda(monkeypatch, tmp_path):
    """Skip without a GPU. With one, turn off TF32, which rounds a thousand times more coarsely."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.delenv("PARTITIONER_TOKEN", raising=False)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
