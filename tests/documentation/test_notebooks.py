"""Runs the notebooks with `SMALL = True`, and tests their install cell against a mock runtime."""

import builtins
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import needs_download, needs_torch, require_module

NOTEBOOK_DIRECTORY = Path(__file__).parents[2] / "colab"


@pytest.mark.slow
@require_module("nbclient")
@pytest.mark.parametrize(
    ("name", "expected_image_count"),
    [
        pytest.param("1_caption_a_photo", 2, marks=[needs_download, require_module("skimage")]),
        ("2_soft_and_hard_attention", 4),
        ("3_novel_objects_and_search", 4),
        pytest.param("4_xla_against_pytorch", 1, marks=needs_torch),
    ],
)
def test_notebook_runs_and_displays_images(tmp_path, monkeypatch, name, expected_image_count):
    import nbclient
    import nbformat

    # Small models spend their time in the compiler, and a pretrained one in its kernels.
    monkeypatch.setenv("XLA_FLAGS", "" if name == "1_caption_a_photo" else "--xla_backend_optimization_level=0")
    notebook = nbformat.reads(
        (NOTEBOOK_DIRECTORY / f"{name}.ipynb").read_text().replace("SMALL = False", "SMALL = True"), 4
    )
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    image_count = sum("image/png" in data or "data:image/jpeg" in data.get("text/html", "") for data in outputs)
    assert image_count == expected_image_count


@pytest.mark.slow
def test_set_source_updates_every_notebook(tmp_path):
    directory = shutil.copytree(NOTEBOOK_DIRECTORY, tmp_path / "colab")
    subprocess.run([sys.executable, directory / "set_source.py", "git+file:///repository"], check=True)
    install_cells = ["".join(json.loads(path.read_text())["cells"][1]["source"]) for path in directory.glob("*.ipynb")]
    assert len(install_cells) == 4 and len(set(install_cells)) == 1
    assert 'SOURCE = "git+file:///repository"' in install_cells[0]


class MockRuntime:
    """Runs the install cell against mock package metadata, imported modules, pip and nvidia-smi."""

    def __init__(self, packages=(), imported=(), environment=(), nvidia_smi_status=None):
        self.versions = {"jax": "0.7.2", "jaxlib": "0.7.2", "numpy": "2.1.3", **dict.fromkeys(packages, "0.7.2")}
        self.imported, self.environment, self.nvidia_smi_status = imported, dict(environment), nvidia_smi_status
        self.pip_calls, self.source_exists = [], True

    def run_process(self, command, **options):
        if command[0] == "nvidia-smi":
            return SimpleNamespace(returncode=self.nvidia_smi_status)
        self.pip_calls.append(command[4:])
        if "jax==0.7.2" in command or not self.source_exists:
            return SimpleNamespace(returncode=1, stderr="pip's error")
        self.versions |= {"jax": "0.11.2", "caption_jax": "0.1.0"}
        return SimpleNamespace(returncode=0)

    def find_distributions(self, name):
        return [SimpleNamespace(version=self.versions[name])] if name in self.versions else []

    def run_install_cell(self):
        modules = {
            "importlib": SimpleNamespace(
                metadata=SimpleNamespace(distributions=self.find_distributions, version=self.versions.get),
                util=SimpleNamespace(find_spec=self.versions.get),
                invalidate_caches=lambda: None,
            ),
            "os": SimpleNamespace(environ=self.environment),
            "shutil": SimpleNamespace(which=lambda name: self.nvidia_smi_status is not None),
            "subprocess": SimpleNamespace(run=self.run_process, CompletedProcess=SimpleNamespace),
            "sys": SimpleNamespace(executable="python", modules=self.imported),
        }
        cell = json.loads((NOTEBOOK_DIRECTORY / "1_caption_a_photo.ipynb").read_text())["cells"][1]
        mock_builtins = vars(builtins) | {"__import__": lambda name, *_: modules[name.partition(".")[0]]}
        exec("".join(cell["source"]), {"__builtins__": mock_builtins})


@pytest.mark.parametrize(
    ("runtime_options", "expected_extra"),
    [
        ({}, "cpu"),
        ({"nvidia_smi_status": 9}, "cpu"),
        ({"packages": ["jax-cuda12-plugin"], "nvidia_smi_status": 0}, "cuda12"),
        ({"packages": ["jax-cuda12-plugin"]}, "cuda12"),
        ({"packages": ["jax-cuda13-plugin"], "nvidia_smi_status": 0}, "cuda13"),
        ({"nvidia_smi_status": 0}, "cuda12"),
        ({"packages": ["nvidia-cudnn-cu13"], "nvidia_smi_status": 0}, "cuda13"),
        ({"packages": ["libtpu"]}, "tpu"),
        ({"environment": {"TPU_ACCELERATOR_TYPE": "v5e-1"}}, "tpu"),
    ],
)
def test_install_cell_selects_accelerator_and_keeps_imported_numpy(runtime_options, expected_extra):
    runtime = MockRuntime(imported=["numpy"], **runtime_options)
    runtime.run_install_cell()
    assert [arguments[1:] for arguments in runtime.pip_calls] == [[f"jax[{expected_extra}]", "numpy==2.1.3"]]


def test_install_cell_requests_restart_after_upgrading_imported_package():
    runtime = MockRuntime(imported=["jax", "numpy"])
    with pytest.raises(SystemExit, match=r"Upgraded jax after import\. Restart"):
        runtime.run_install_cell()
    runtime.pip_calls.clear()
    runtime.run_install_cell()
    assert not runtime.pip_calls


def test_install_cell_reports_pip_failure():
    runtime = MockRuntime()
    runtime.source_exists = False
    with pytest.raises(SystemExit, match=r"(?s)SOURCE=.*pip's error"):
        runtime.run_install_cell()
