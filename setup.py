"""Maps the four top-level source folders into the `psenet` package. The metadata is in pyproject.toml."""

from setuptools import find_namespace_packages, setup

FOLDERS = ("configs", "datasets", "launcher", "models")

setup(
    package_dir={"psenet": "psenet", **{f"psenet.{folder}": folder for folder in FOLDERS}},
    packages=[
        "psenet",
        "psenet.system",
        *(f"psenet.{folder}" for folder in FOLDERS),
        *(
            f"psenet.{folder}.{package}"
            for folder in FOLDERS
            for package in find_namespace_packages(folder, exclude=["*__pycache__"])
        ),
    ],
    package_data={"psenet": ["py.typed"], "psenet.launcher.reports": ["*.css", "*.jinja"]},
    include_package_data=False,
)
