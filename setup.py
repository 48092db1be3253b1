"""What setup.cfg cannot say: the library that shortens a private scheduler's pauses."""

from setuptools import Extension, find_packages, setup

setup(
    packages=[*find_packages(include=["pbsreset*"]), "pbsreset_strategies"],
    ext_modules=[
        # It is preloaded and never imported, so it suits every Python. Without a compiler it is
        # left out, and the daemons run at their stock speed.
        Extension(
            "pbsreset.private.short_pauses",
            ["pbsreset/private/short_pauses.c"],
            libraries=["dl"],
            optional=True,
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp39"}},
)
