"""The build uses the PyTorch that is there, and the import refuses one that would not fit."""

import importlib.util
import os
import runpy
import site
import sys
import sysconfig
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
import setuptools.build_meta  # noqa: F401 (loaded before the tests hide the package folders)

from torchops._library import check_build

BACKEND = Path(__file__).parents[1] / "tools" / "build_backend.py"
COMPILERS = runpy.run_path(str(BACKEND.with_name("compilers.py")))
GPU_BUILD = {"torch": "2.11.0+cu128", "cuda": "12.8"}
CPU_BUILD = {"torch": "2.11.0+cpu", "cuda": None}


@pytest.mark.parametrize(
    ("build", "version", "cuda"),
    [
        (GPU_BUILD, "2.11.0+cu128", "12.8"),
        (GPU_BUILD, "2.11.3+cu126", "12.6"),
        (CPU_BUILD, "2.11.1+cpu", None),
        (CPU_BUILD, "2.11.0+cu130", "13.0"),
    ],
)
def test_the_same_minor_release_is_accepted(build, version, cuda):
    assert check_build(build, version, cuda) is None


@pytest.mark.parametrize(
    ("build", "version", "cuda"),
    [
        (GPU_BUILD, "2.12.0+cu128", "12.8"),
        (GPU_BUILD, "2.1.1+cu121", "12.1"),
        (GPU_BUILD, "3.11.0+cu128", "12.8"),
        (GPU_BUILD, "2.11.0+cu130", "13.0"),
        (GPU_BUILD, "2.11.0+cpu", None),
        (CPU_BUILD, "2.12.0+cpu", None),
    ],
)
def test_a_mismatch_names_both_versions_and_the_command(build, version, cuda):
    with pytest.raises(ImportError) as refusal:
        check_build(build, version, cuda)
    message = str(refusal.value)
    assert f"built for PyTorch {build['torch']} (CUDA {build['cuda']})" in message
    assert f"this is PyTorch {version} (CUDA {cuda})" in message
    assert "pip install --force-reinstall" in message


def build_requirements():
    """What the backend asks pip for, which must be the same for every kind of build."""
    hooks = runpy.run_path(str(BACKEND))
    wheel, *others = (
        hooks[f"get_requires_for_build_{kind}"]() for kind in ("wheel", "editable", "sdist")
    )
    assert others == [wheel, wheel]
    return wheel


@pytest.fixture
def hidden_packages(tmp_path, monkeypatch):
    """As under pip's isolation: torch cannot be imported, and this is the user's package folder."""
    visible = [folder for folder in sys.path if not Path(folder, "torch").exists()]
    monkeypatch.setattr(sys, "path", visible)
    monkeypatch.setattr(importlib.util, "find_spec", PathFinder.find_spec)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    monkeypatch.setattr(site, "getsitepackages", list)
    monkeypatch.setattr(site, "getusersitepackages", lambda: str(tmp_path / "absent"))
    return tmp_path


def test_a_torch_that_can_be_imported_is_not_asked_for():
    assert build_requirements() == []


@pytest.mark.parametrize("folder", [".", "elsewhere"])
def test_a_torch_hidden_by_isolation_is_used(hidden_packages, folder):
    (hidden_packages / folder / "torch").mkdir(parents=True)
    (hidden_packages / folder / "torch" / "__init__.py").touch()
    (hidden_packages / "link.pth").write_text(folder)
    assert build_requirements() == []
    assert sys.path[-1] == str(hidden_packages / folder)


def test_torch_is_asked_for_when_there_is_none(hidden_packages):
    (hidden_packages / "torch").mkdir()  # as an uninstall can leave behind
    assert build_requirements() == ["torch>=2.11"]
    assert str(hidden_packages) not in sys.path


def script(folder, name, body):
    path = folder / name
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    "macros", ["#define __GNUC__ 16", "#define __GNUC__ 4\n#define __clang__ 1"]
)
def test_a_compiler_of_cpp23_is_accepted(tmp_path, monkeypatch, macros):
    monkeypatch.setenv("CXX", "env " + script(tmp_path, "cxx", f"echo '{macros}'"))
    assert COMPILERS["check_cpp_compiler"]() is None


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("echo '#define __GNUC__ 15'", "GCC 16 or newer.* is GCC 15"),
        ("echo no >&2; false", "said: no"),
    ],
)
def test_an_old_compiler_is_refused(tmp_path, monkeypatch, body, message):
    monkeypatch.setenv("CXX", script(tmp_path, "cxx", body))
    with pytest.raises(SystemExit, match=message):
        COMPILERS["check_cpp_compiler"]()


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with pytest.raises(SystemExit, match=r"absent.* cannot be run"):
        COMPILERS["check_cpp_compiler"]()


@pytest.mark.parametrize(
    ("named", "accepted", "flags"),
    [
        ({}, "*", []),
        ({"CC": "own"}, "*", ["-ccbin", "own"]),
        ({}, "g++-14|g++-12", ["-ccbin", "g++-14"]),
        ({"CC": "gcc-16"}, "g++-15", ["-ccbin", "g++-15"]),
    ],
)
def test_nvcc_gets_a_host_compiler_that_it_accepts(tmp_path, monkeypatch, named, accepted, flags):
    monkeypatch.setattr(os, "environ", named)
    nvcc = script(tmp_path, "nvcc", f'case "$2" in {accepted}) exit 0;; esac; exit 1')
    assert COMPILERS["host_compiler_flags"](nvcc) == flags


@pytest.mark.parametrize(
    ("body", "reason"),
    [("echo unsupported >&2; false", "unsupported"), ("echo '#define __GNUC__ 11'", "GCC 11")],
)
def test_nvcc_without_a_host_compiler_gives_the_reason(tmp_path, body, reason):
    nvcc = script(tmp_path, "nvcc", body)
    with pytest.raises(SystemExit, match=f"TORCHOPS_CPU_ONLY.*{reason}"):
        COMPILERS["host_compiler_flags"](nvcc)
