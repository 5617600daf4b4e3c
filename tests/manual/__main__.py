"""python -m tests.manual PAGE: run a page's examples in order, in the working folder."""

import json
import subprocess
import sys
from pathlib import Path

from graphkiln.banks.records import parse_record
from tests.manual import pages, stages


def _shell(command):
    # This machine stands in for the board.
    command = command.replace("--target cortex-a57", "--target native")
    subprocess.run(["bash", "-ec", command], check=True)


def _run(language, text, names):
    match language:
        case "python":
            exec(compile(text, "<example>", "exec"), names)
        case "sh":
            _shell(text)
        case "json":
            stated = json.loads(text)
            assert parse_record(text.encode(), stated["target"]).to_json() == stated
        case "c":
            Path("main.c").write_text(text)
            _shell("gcc -Wall -Werror -Ikit main.c kit/libkiln_net.a -lm -pthread && ./a.out")
        case _:
            raise AssertionError(f"nothing runs examples in {language}")


def main(page):
    stage = stages.OWN.get(page, stages.any_page)()
    names = next(stage)
    names |= {"__name__": "example"}
    for language, text in pages.examples(page):
        print(text, flush=True)
        _run(language, text, names)
    next(stage, None)


if __name__ == "__main__":
    main(sys.argv[1])
