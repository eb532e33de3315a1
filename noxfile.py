"""``nox`` runs tests, lint and types. ``nox --list`` shows the slower sessions."""

import os
import sys
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["tests", "lint", "types"]
nox.options.reuse_venv = "yes"

# The release that the figures are for. Where a small CPU build is on offer, pip takes that.
TORCH = "torch==2.13.0"
# Playwright 1.66 sends a command that a stock Firefox 153 lacks.
PLAYWRIGHT_FOR_FIREFOX = "playwright==1.58.*"
PROJECT = Path(__file__).parent


def install(session: nox.Session, extras: str, *more: str) -> None:
    session.install(TORCH, "-e", f".[{extras}]", *more)


@nox.session
def tests(session):
    """The quick tests."""
    install(session, "test")
    session.run("pytest", "-n", "2", *session.posargs)


@nox.session
def lint(session):
    """Style, formatting and layering."""
    session.install("ruff", "import-linter")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports")


@nox.session
def types(session):
    """mypy on the source."""
    install(session, "dev,test")
    session.run("mypy")


@nox.session
def slow(session):
    """The whole corpus with its reproductions, a model over 2 GB, Firefox, and the like."""
    install(session, "test", PLAYWRIGHT_FOR_FIREFOX)
    others = ["--ignore=tests/checks/test_pretrained.py", "--ignore=tests/api/test_executorch.py"]
    others += ["--ignore=tests/runtimes/test_real_models.py"]
    session.run("pytest", "-m", "slow", "-n", "2", *others, *session.posargs)


@nox.session
def models(session):
    """Pretrained models from huggingface.co."""
    install(session, "test,models")
    session.run("pytest", "-m", "slow", "tests/checks/test_pretrained.py", *session.posargs)


@nox.session
def runtimes(session):
    """The browser, WebGPU, OpenCV and ONNX Runtime 1.17. Needs npm, and Vulkan or micromamba."""
    install(session, "test,webgpu")
    folder = Path(session.create_tmp()).absolute()
    package = ["--no-save", "--ignore-scripts", "--prefix", folder / "web", "onnxruntime-web"]
    session.run("npm", "install", *package, external=True)
    old = folder / "old"
    session.run("python", "-m", "venv", "--without-pip", old)
    session.run("pip", "--python", old, "install", "-q", "onnxruntime==1.17.3", "numpy<2")
    found = {
        "NODE_PATH": folder / "web" / "node_modules",
        "OPCHECK_OLD_ONNXRUNTIME": old / "bin" / "python",
    }
    if sys.platform == "linux" and not any(Path("/usr/share/vulkan/icd.d").glob("*.json")):
        vulkan, packages = folder / "vulkan", ["mesa-lavapipe", "libvulkan-loader"]
        session.run(
            "micromamba",
            "create",
            "-qy",
            "-p",
            vulkan,
            "-c",
            "conda-forge",
            *packages,
            external=True,
        )
        found["LD_LIBRARY_PATH"] = vulkan / "lib"
    environment = {name: str(path) for name, path in found.items()}
    session.run("pytest", "-m", "", "tests/runtimes", *session.posargs, env=environment)


@nox.session
def generators(session):
    """Files by optimum-onnx and onnxruntime-genai: right ones, ten planted faults, and time."""
    install(session, "models")
    # Only its builder is used, which needs nothing more.
    session.install("--no-deps", "onnxruntime-genai")
    # optimum-onnx needs an older transformers.
    folder = session.cache_dir / "generators"
    tools = folder / "optimum" / ("Scripts" if os.name == "nt" else "bin")
    if not tools.exists():
        session.run("python", "-m", "venv", tools.parent)
    session.run(tools / "pip", "install", TORCH, "optimum-onnx[onnxruntime]", external=True)
    words = [folder, "--optimum-cli", tools / "optimum-cli", *session.posargs]
    session.run("python", "-m", "benchmarks.generators", *words)


@nox.session
def mutation(session):
    """Subtle planted faults: how many are caught, and how many innocent nodes blamed."""
    install(session, "test")
    session.run("python", "-m", "benchmarks.mutation")


@nox.session
def trust(session):
    """Small models of many architectures, each fail settled against a plain export."""
    install(session, "models")
    session.run("python", "-m", "benchmarks.trust", *session.posargs)


@nox.session
def trial(session):
    """Unseen models of five libraries, each verdict settled against a plain run. Resumable."""
    libraries = ["torch==2.14.1", "torchvision==0.29.1", "timm", "diffusers"]
    session.install(*libraries, "onnxconverter-common", "-e", ".[models]")
    session.run("python", "-m", "benchmarks.trial", *session.posargs)


@nox.session
def bench(session):
    """Time and memory. Wants an otherwise idle machine."""
    install(session, "models,sweep", "onnxconverter-common", "polygraphy")
    session.run("python", "-m", "benchmarks.speed", *session.posargs)
    for name in () if session.posargs else ("compare_speed", "fix_speed", "diff_speed"):
        session.run("python", "-m", f"benchmarks.{name}")


@nox.session
def agreement(session):
    """An int8 classifier on real sentences, beside a plain loop and beside NNCF."""
    install(session, "models", "nncf")
    session.run("python", "-m", "benchmarks.agreement", *session.posargs)


@nox.session
def nightly(session):
    """The pretrained suite and the sweep against their baselines. `-- --update` renews those."""
    install(session, "models,sweep")
    work = {"pretrained": ["suite", "benchmarks/pretrained.toml"], "sweep": ["sweep", "-j", "2"]}
    regressed = []
    for name, command in work.items():
        baseline = f"reports/baselines/{name}.sarif"
        if "--update" in session.posargs:
            session.run("opcheck", *command, "--save-baseline", baseline, success_codes=[0, 1])
            continue
        try:
            session.run("opcheck", *command, "--baseline", baseline)
        except nox.command.CommandFailed:
            regressed.append(name)
    if regressed:
        session.error(f"Worse than the baseline: {', '.join(regressed)}")


@nox.session(python="3.13", venv_backend="uv", reuse_venv=False)
def newest(session):
    """The quick tests on the newest torch. Needs uv."""
    session.install("-e", ".[test]")
    session.run("pytest", "-n", "2", *session.posargs)


@nox.session(python="3.11", reuse_venv=False)
def oldest(session):
    """The quick tests on the oldest allowed releases. tests/conftest.py lists the exceptions."""
    dependencies = nox.project.load_toml(PROJECT / "pyproject.toml")["project"]["dependencies"]
    session.install(*(each.replace(">=", "==") for each in dependencies), "-e", ".[test]")
    session.run("pytest", "-n", "2", *session.posargs)


@nox.session
def portable(session):
    """The tests for Windows and macOS: processes, paths, logs, and a check from end to end."""
    install(session, "test")
    files = ["tests/reporting/test_sarif.py", "tests/baselines", "tests/config"]
    session.run("pytest", "-m", "", "tests/isolation/test_systems.py", *session.posargs)
    session.run("pytest", *files, *session.posargs)


@nox.session
def gpu_wheel(session):
    """The tests of providers with onnxruntime-gpu. Some are skipped without a GPU."""
    install(session, "test")
    folder = Path(session.create_tmp()).absolute() / "gpu"
    session.install("--no-deps", "--upgrade", "--target", str(folder), "onnxruntime-gpu")
    session.run(
        "pytest", "-m", "", "tests/runtimes/test_devices.py", env={"OPCHECK_GPU_WHEEL": str(folder)}
    )


@nox.session
def executorch(session):
    """A real edge program, in an environment of its own."""
    install(session, "test", "executorch==1.4.1")
    session.run("pytest", "-m", "slow", "tests/api/test_executorch.py")


@nox.session
def sarif(session):
    """Microsoft's SARIF validator, offline. Needs npm, and OPCHECK_SARIF_SCHEMA."""
    schema = os.environ.get("OPCHECK_SARIF_SCHEMA")
    if not schema:
        session.error("Set OPCHECK_SARIF_SCHEMA to the path of sarif-schema-2.1.0.json.")
    install(session, "test")
    folder = session.create_tmp()
    package = "@microsoft/sarif-multitool@5.7.0"
    session.run("npm", "install", "--no-save", "--prefix", folder, package, external=True)
    validator = Path(folder, "node_modules", ".bin", "sarif-multitool")
    session.run("python", "-m", "tests.validate_with_microsoft", validator, schema, folder)


@nox.session(reuse_venv=False)
def package(session):
    """The main job, installed from a wheel and from a git URL, run outside the checkout."""
    session.install(TORCH, "build")
    with tempfile.TemporaryDirectory() as folder:
        session.run("python", "-m", "build", "--wheel", "--outdir", folder)
        Path(folder, "pooling.py").write_bytes((PROJECT / "examples" / "pooling.py").read_bytes())
        with session.chdir(folder):
            for source in (*Path(folder).glob("*.whl"), f"git+{PROJECT.as_uri()}"):
                session.run("pip", "uninstall", "-q", "-y", "opcheck")
                session.install(str(source))
                check = ["opcheck", "check", "pooling.py:build", "--html", "page.html"]
                said = session.run(*check, success_codes=[1], silent=True)
                if "FAIL aten.avg_pool2d" not in said or "Reproduction, beside" not in said:
                    session.error(said)
