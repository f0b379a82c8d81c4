"""Whether the time to read a batch's table grows in step with its rows."""

import resource
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path
from statistics import median

import openpyxl

from benchmarks.options import Options
from benchmarks.report import Section, Target, number, summary
from benchmarks.script import WrongOutcome
from benchmarks.stage import Stage
from perdure.cli.commands import batch_file

_HEADER = ("id", "name", "account", "amount", "due", "note")
_FULL_SIZE, _MOST_TIMES_AS_LONG = 100_000, 12


async def measure(stage: Stage, options: Options) -> Section:
    sizes = (options.table_rows // 10, options.table_rows)
    rows = [("Format", *(f"{size:,} rows, CPU ms" for size in sizes), "Ratio")]
    targets, samples = [], {}
    for format, save in (("csv", _save_csv), ("xlsx", _save_xlsx)):
        files = {size: save(stage.home / f"{size}.{format}", size) for size in sizes}
        _time(files[sizes[0]], sizes[0])  # loads chardet's models
        rounds = [[_time(files[size], size) for size in sizes] for _ in range(options.rounds)]
        small, large = samples[format] = list(zip(*rounds, strict=True))
        ratio, in_full = median(large) / median(small), sizes[1] >= _FULL_SIZE
        rows.append((format, summary(small), summary(large), number(ratio)))
        name = f"Ten times the rows of {format}, times as long"
        targets.append(Target.judge(name, ratio, "≤", _MOST_TIMES_AS_LONG, in_full=in_full))
    return Section("Reading tables", rows, targets=targets, samples=samples)


def _payments(size: int) -> Iterator[tuple[int, str, str, float, date, str]]:
    for n in range(size):
        due = date(2030, 1, 1) + timedelta(n % 365)
        yield n, f"José Müller {n}", f"{n:08}", n + 0.25, due, f"Invoice {n}, second reminder"


def _save_csv(path: Path, size: int) -> Path:
    """As Excel saves it in Germany, so that every date and amount has to be respelled."""
    lines = ["Payments", "", ";".join(_HEADER)]
    for id, name, account, amount, due, note in _payments(size):
        lines.append(f"{id};{name};{account};{str(amount).replace('.', ',')};{due:%d.%m.%Y};{note}")
    path.write_text("\r\n".join(lines), encoding="cp1252")
    return path


def _save_xlsx(path: Path, size: int) -> Path:
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    for row in (_HEADER, *_payments(size)):
        sheet.append(row)
    workbook.save(path)
    return path


def _time(path: Path, size: int) -> float:
    began = _processor_ms()
    lines = batch_file.read(str(path)).lines
    spent = _processor_ms() - began
    if len(lines) != size or '"amount": "1.25", "due": "2030-01-02"' not in lines[1].input:
        raise WrongOutcome(f"{path.name} gave {len(lines)} items, the second {lines[1].input}.")
    return spent


def _processor_ms() -> float:
    """With that of the children that have ended, since a workbook is read in one."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return 1000 * sum(usage.ru_utime + usage.ru_stime for usage in usages)
