import subprocess
import sys


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_import_loads_neither_torch_nor_fastapi():
    done = python(
        "import sys, rlvitals as rv; rv.Stats().summaries(); rv.Summary()\n"
        "print(sorted({'torch', 'fastapi', 'rlvitals_service'} & set(sys.modules)))"
    )
    assert done.stdout == "[]\n", done.stderr


def test_a_tensor_call_without_torch_names_the_cure():
    done = python("import sys; sys.modules['torch'] = None; import rlvitals; rlvitals.measure")
    assert "rlvitals.measure needs PyTorch. Install torch" in done.stderr
