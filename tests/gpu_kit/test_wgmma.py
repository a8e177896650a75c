import shutil

import pytest

from gpu_kit.stages import wgmma


@pytest.mark.nvcc
@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_the_probe_compiles_without_warnings(tmp_path, capfd):
    wgmma.build(tmp_path / "wgmma")
    assert b"with_wgmma" in (tmp_path / "wgmma").read_bytes()
    assert capfd.readouterr().err == ""  # ptxas warns if it has to serialize the chain
