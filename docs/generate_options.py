"""Write options.md from the option table: `make docs`."""

from pathlib import Path

from graphkiln.options import TABLE, default_text

PAGE = Path(__file__).with_name("options.md")

_TEMPLATE = """\
<!-- Written by `make docs` from the table in src/graphkiln/options.py. -->

# Options

| Keyword | Takes | Default | Meaning |
|---|---|---|---|
{rows}

On the command line each is a flag: `--max-memory-bytes 1000000`, `--no-optimize`, and `--target`
once for each target. An unknown name, or a value of the wrong kind, is an `OptionError`.

The default `threads` counts each physical core once, within the affinity mask and the cgroup's CPU
quota. Where OpenMP has bound the calling thread to one place, as `OMP_PROC_BIND=true` and
`import torch` do, all of OpenMP's places count. A mask from `taskset` or `sched_setaffinity`
is kept.

## Levels

The narrowest level that sets an option wins. `None` means "not set here".

```python
graphkiln.configure(threads=4)  # global
session = graphkiln.Session(threads=2)  # session
model = session.compile("model.onnx", threads=1)  # graph
model = session.load("model.kiln")  # runs on 2 threads
```

`load` uses only {at_load}. It refuses any other option in its own call,
and passes over those of the wider levels.

Every level also takes a mapping, `options={{"threads": 2}}`, which may use these spellings too:

| Spelling | Option |
|---|---|
{aliases}

## Environment

An option set at any level beats its variable, with one exception: `TUNE_BANK_PATH` beats
`op_bank_path`.

| Variable | Meaning |
|---|---|
{variables}
| `TUNE_BANK_PATH` | A folder for both banks; see [the lookup order](tuning.md#the-lookup-order) |
| `GRAPHKILN_CACHE_DIR` | The folder of the caches, in place of the user's cache directory |
| `GRAPHKILN_CC` | A system C compiler, in place of the bundled one |

A variable that is empty is not set. In every path, `~` is the home folder. The
[adapters](onnxruntime.md) and the [CUDA back end](cuda.md#tritons-variables) have variables of
their own.
"""


def render() -> str:
    options = TABLE.items()
    return _TEMPLATE.format(
        rows="\n".join(
            f"| `{name}` | {option.kind.description} | {default_text(name)} | {option.help} |"
            for name, option in options
        ),
        at_load=" and ".join(f"`{name}`" for name, option in options if option.at_load),
        aliases="\n".join(f"| `{o.alias}` | `{name}` |" for name, o in options if o.alias),
        variables="\n".join(
            f"| `{o.variable}` | Sets `{name}` |" for name, o in options if o.variable
        ),
    )


if __name__ == "__main__":
    PAGE.write_text(render())
