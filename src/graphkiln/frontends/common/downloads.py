"""Recognise what a failed download leaves in place of a model file."""

from graphkiln.errors import FormatError


def refuse_failed_download(content: bytes, name: str) -> None:
    start = content[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith(b"version https://git-lfs"):
        raise FormatError(
            f"{name} is a Git LFS pointer, not the file that it stands for. "
            "Run `git lfs pull`, or download the file itself"
        )
    if start.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        raise FormatError(
            f"{name} is a web page (HTML), not a model. Download it again from the link to the "
            "raw file"
        )
