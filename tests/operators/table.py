"""The sweep's log as the page docs/operators.md."""

import torch

from . import samples

TARGETS = ("host", "ascend", "cuda", "interpreter")
_SHORT = dict(zip(samples.DTYPES, ("fp32", "bf16", "fp16", "fp64", "int64", "int32", "uint8", "bool")))

_PAGE = """# Operators

Any op may stand in a compiled function. One that has no lowering runs eagerly, its neighbours stay compiled, and the
report says why. This page shows which is which, for the {count} entries of the operator database of torch {version}.
`python -m tests.operators.sweep` writes it.

## Results

{summary}

*Run* counts the entries that the sweep has reached, and *judged* those that exist in the dtype and have a sample for
which eager is an oracle. *Compiled* ones had no eager op in any sample, forward or backward. Matmul, convolution and
attention count as compiled, also as library calls. A target and dtype with no row have not been run. The sweep
takes its jobs in random order, so a row with fewer than all entries is a random part of them.

## Limits

| ops | what happens |
|---|---|
| `sort`, `argsort` | Kernels for rows known to hold at most 64 elements, else a library call. |
| `sort` of integers on a 910 | Kernels up to 256 elements, else the library's sort of floats, 22 bits at a time. |
| `topk` | A library call, so its choice among ties is eager's. |
| `median`, `isin` | Compiled for rows known to hold at most 64 elements, else eager. |
| `kthvalue`, `mode` | Eager, which alone defines the choice among ties. |
| `_grouped_mm` | Rows past the last offset are zero. Offsets that decrease or pass the end raise. |
| `histc` | Eager for 16-bit floats. |
| `bincount` | The host reads the size, unless you slice to `minlength` or `torch._check` that it is that. |
| `repeat_interleave` by a tensor | Compiled if `output_size` is given. |
| `logcumsumexp` | Compiled if the scanned dim has a fixed size. |
| `addmm`, `baddbmm`, `addmv` | A library call if `alpha` is 0 or a factor is dynamic, so NaN shows as in eager. |
| `one_hot`, `max_pool1d`, 1-d nearest upsampling | Traced as other ops: for a permuted input, strides may differ. |
| nearest upsampling | Free of gathers for whole factors of a fixed height and width. Other resampling gathers. |
| `digamma`, `polygamma`, `erfinv`, `ndtri`, `erfcx`, `log_ndtr`, Bessel I and K | In fp64, so eager on Ascend. |
| complex numbers | Arithmetic, `abs`, `angle`, `exp`, `polar`, `conj`, sums, views and indexing. The rest is eager. |
| `cond`, `while_loop`, `scan`, `map`, `associative_scan`, `switch` | [Compiled](control-flow.md), with gradients. |
| matrix factorisations, FFTs, sizes that depend on the data | Eager. |

## Method

- For each entry and dtype a seeded draw takes up to the stated number of the database's samples, of at most 20,000
  elements. Elementwise ops get one more: zeros of both signs, infinities, NaN and the ends of the range, in all pairs.
  There eager's vector and scalar loops can disagree, as on `maximum(0.0, -0.0)`, and either answer counts.
- AOTAutograd traces them with static shapes, with a backward wherever the entry has one. Dynamo is not involved.
- Results, gradients, arguments afterwards, dtypes, aliasing, and the results' strides and signs of zeros must be
  eager's. Integers must be equal. Floats must be within `torch.testing`'s default tolerance of eager's. Failing that,
  they must be within that tolerance, plus twice eager's own largest error, of eager's result in fp64.
- A sample is left out if it is sparse, if eager raises, if AOTAutograd cannot trace it, if it draws random
  numbers, or if `aot_eager` also differs from eager.
- *dynamic* is fp32 traced with every size symbolic, and run at the size that it was traced with.
- *strides* compares the strides that tracing gives each result, which compiled code keeps, with eager's on the CPU.
  Each sample runs channels last, reversed and transposed, and again with leading dims added up to four.
- *errors* are the database's calls that must raise, where tracing lets them through and `aot_eager` raises.
- *host* builds and runs the C++ kernels. *ascend* runs the Ascend kernels in Triton's interpreter, not on an NPU, for
  the default SoC and CANN. *cuda* runs on a GPU, against eager on that GPU. *interpreter* runs the host's fused IR in
  the IR interpreter, so it checks no emitter.
{failures}
## Entries

✓ is compiled, *eager* has an op that runs eagerly, – was not judged, and a blank was not run. The last column names the
other dtypes that were judged right, on the host or else in the IR interpreter.

| entry | host, fp32 | ascend, fp32 | also right in |
|---|---|---|---|
{entries}
"""


def failed(row):
    return row["verdict"] in ("wrong", "crash")


def summary(rows):
    lines = ["| target | dtype | run | judged | samples | compiled | wrong | crashed | drawn |", "|---" * 9 + "|"]
    for target in TARGETS:
        for dtype in samples.KINDS:
            run = [row for (_, *key), row in rows.items() if key == [dtype, target]]
            if not (judged := [row for row in run if row["verdict"] == "right" or failed(row)]):
                continue
            compiled = sum(row["verdict"] == "right" and not row["fallbacks"] for row in judged)
            share = "" if dtype in ("errors", "strides") else f"{compiled} ({compiled / len(judged):.0%})"
            counts = [sum(row["verdict"] == verdict for row in run) for verdict in ("wrong", "crash")]
            drawn = "; ".join(sorted({_settings(row) for row in judged if "asked" in row}))
            cells = [target, _SHORT.get(dtype, dtype), len(run), len(judged), sum(row["samples"] for row in judged)]
            lines.append(f"| {' | '.join(map(str, [*cells, share, *counts, drawn]))} |")
    return "\n".join(lines)


def _settings(row):
    drawn = "all" if row["dtype"] == "errors" else f"{row['asked']} with seed {row['seed']}"
    return f"{drawn}, -O{row['optimise']}" if row["target"] == "host" and row["dtype"] != "strides" else drawn


def _cell(row):
    if row is None:
        return ""
    if row["verdict"] == "right":
        return "eager" if row["fallbacks"] else "✓"
    return f"**{row['verdict']}**" if failed(row) else "–"


def _last_words(row):
    return row["details"][0].strip().splitlines()[-1].rpartition(": ")[2][:200]


def render(rows):
    entries = []
    for name in sorted(samples.OPS):
        cells = [_cell(rows.get((name, "float32", target))) for target in ("host", "ascend")]
        others = {d: rows.get((name, d, "host")) or rows.get((name, d, "interpreter")) for d in samples.DTYPES[1:]}
        right = [_SHORT[dtype] for dtype, row in others.items() if row and row["verdict"] == "right"]
        entries.append(
            f"| `{name}` | {' | '.join(cells)} | {'all' if len(right) == len(others) else ' '.join(right)} |"
        )
    failures = [
        f"- `{op}`, {_SHORT.get(dtype, dtype)}, {target}: {_last_words(row)}\n"
        for (op, dtype, target), row in sorted(rows.items())
        if failed(row)
    ]
    return _PAGE.format(
        count=len(samples.OPS),
        version=torch.__version__.partition("+")[0],
        summary=summary(rows),
        failures="\n## Differences from eager\n\n" + "".join(failures) if failures else "",
        entries="\n".join(entries),
    )
