"""Package metadata, read from settings.ini so that nbdev and pip agree."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

root = Path(__file__).parent
parser = ConfigParser(delimiters=["="])
parser.read(root / "settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]

oracles = settings["oracle_requirements"].split()
setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=(root / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    keywords=settings["keywords"].split(),
    license_expression=settings["license"],
    license_files=["LICENSE"],
    classifiers=[
        "Intended Audience :: Science/Research",
        "Programming Language :: Python :: 3",
        "Topic :: Multimedia :: Sound/Audio :: Sound Synthesis",
        "Typing :: Typed",
    ],
    python_requires=f">={settings['min_python']}",
    packages=[settings["lib_path"]],
    package_data={settings["lib_path"]: ["py.typed", "models/**/*", "templates/*"]},
    include_package_data=False,
    install_requires=settings["requirements"].split(),
    extras_require={
        "oracles": oracles,
        "peers": settings["peer_requirements"].split(),
        # The oracles hold numpy at 1.26, which has no build for Python 3.13.
        "dev": settings["dev_requirements"].split() + [f'{name}; python_version < "3.13"' for name in oracles],
    },
    entry_points={"console_scripts": settings["console_scripts"].split()},
)
