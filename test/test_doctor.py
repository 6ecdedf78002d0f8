import os

from support import speechlm


def findings(result):
    lines = [line for line in result.stdout.splitlines() if not line.startswith(" ")]
    return {line[6:24].strip(): (line[:6].strip(), line[25:]) for line in lines}


def test_a_sound_installation_trains_on_two_ranks():
    result = speechlm("doctor", timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr
    found = findings(result)
    assert found["two ranks"][0] == found["extra serve"][0] == "ok"
    assert "extra ctranslate2" in found  # The longest name.
    assert "fp32" in found["precisions"][1] and "deepspeed 0." in found["packages"][1]


def test_broken_libraries_are_named_with_remedies(tmp_path):
    for library in ("torch", "soundfile"):
        (tmp_path / f"{library}.py").write_text(f"raise OSError('lib{library}.so is missing')")
    (tmp_path / "numpy-1.23.dist-info").mkdir()
    (tmp_path / "numpy-1.23.dist-info" / "METADATA").write_text("Name: numpy\nVersion: 1.23\n")
    result = speechlm("doctor", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    failed = {name: text for name, (status, text) in findings(result).items() if status == "FAIL"}
    assert result.returncode == 1 and failed == {
        "packages": "numpy is 1.23, not >=2.0",
        "audio": "soundfile cannot be loaded: libsoundfile.so is missing",
        "one rank": "OSError: libtorch.so is missing",
    }
    assert "pip install 'numpy>=2.0'" in result.stdout and "pytorch.org" in result.stdout


def test_a_hang_is_ended_and_reported(tmp_path):
    (tmp_path / "torch.py").write_text("import time; time.sleep(600)")
    result = speechlm("doctor", "--timeout", "0.2", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert findings(result)["one rank"] == ("FAIL", "no answer in 0.2 s (--timeout)")
    assert "raise --timeout" in result.stdout and "--force-reinstall" not in result.stdout
