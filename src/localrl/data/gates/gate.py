"""Takes conversations through the gates, and writes every verdict."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

from localrl import console
from localrl.data.gates import meaning, structure
from localrl.data.gates.duplicates import Duplicates, exactly
from localrl.data.gates.judging import GateJudge, NoVerdict
from localrl.data.gates.overlap import Overlap
from localrl.data.gates.verdicts import CHECKS, GATES, GateVerdict, Structure
from localrl.data.spool import Spool
from localrl.data.transcripts import Transcript, as_written, is_learned, paired, read_rows
from localrl.errors import InputError, RunError
from localrl.files import created, fingerprint, write_json
from localrl.recipe.improving import GateSettings
from localrl.rows.row import Row

FORMAT = 1
KEPT, VERDICTS, REPORT = "kept.jsonl", "verdicts.jsonl", "report.json"
_AT_ONCE = 8
_SAMPLE = 2000
_SILENT_IN_A_ROW = 24
_Item = tuple[GateVerdict, Transcript | None]


class Gates:
    """Filters conversations by duplicates, overlap with evaluation tasks, structure, meaning and labels."""

    def __init__(self, settings: GateSettings, held_out: Mapping[str, str], judge: GateJudge | None) -> None:
        """`held_out` has the text of each evaluation task, by its name."""
        self._settings, self._judge = settings, judge
        self._overlap = Overlap(held_out, settings.overlap)
        self._held_out = len(held_out)

    def run(self, sources: Sequence[str], out: Path) -> dict[str, Any]:
        """Writes the folder `out`, whole or not at all, and returns its report."""
        items = Spool(_read(row, self._settings.pass_score) for source in sources for row in read_rows(source))
        if not items:
            raise InputError(f"{', '.join(sources)} holds no conversations.")
        counts: dict[str, Counter[str]] = {name: Counter() for name in ("gate", "structure", "defects", *CHECKS)}
        answers = self._judge.remembering(out.with_name(f".judged-{out.name}")) if self._judge else nullcontext()
        with answers, created(out) as folder:
            folder.mkdir()
            with (folder / KEPT).open("w") as kept, (folder / VERDICTS).open("w") as verdicts:
                for verdict, transcript in self._verdicts(items):
                    print(json.dumps({"format": FORMAT, "kept": not verdict.gate} | asdict(verdict)), file=verdicts)
                    if transcript and not verdict.gate:
                        print(json.dumps(transcript.as_row()), file=kept)
                    _count(verdict, counts)
            report = {
                "rows": len(items),
                "kept": counts["gate"][""],
                "rejected_by": {gate: counts["gate"][gate] for gate in GATES},
                "structure": dict(counts["structure"]),
                "defects": dict(counts["defects"]),
                "meaning": {check: dict(counts[check]) for check in CHECKS},
                "evaluation_tasks": self._held_out,
                "judge": self._judge and self._judge.name,
            }
            write_json(folder / REPORT, FORMAT, report)
        return report

    def _verdicts(self, items: Spool[_Item]) -> Iterator[_Item]:
        sample = (items[index][1] for index in range(0, len(items), len(items) // _SAMPLE + 1))
        duplicates = Duplicates((one.messages for one in sample if one), self._settings.similarity)
        rated = {exactly(one.messages): _name(verdict) for verdict, one in items if one and meaning.scores_of(one)}
        ruled, silent = (self._by_rule(*item, duplicates, rated) for item in items), 0
        with console.progress("Gates", len(items)) as advance, ThreadPoolExecutor(_AT_ONCE) as threads:
            while batch := list(islice(ruled, 4 * _AT_ONCE)):
                for verdict, transcript in threads.map(lambda item: self._finish(*item), batch):
                    if verdict.judge:
                        silent = silent + 1 if verdict.reason.startswith("the judge gave no") else 0
                    if silent == _SILENT_IN_A_ROW:
                        raise RunError(f"For {silent} conversations in a row, {verdict.reason}")
                    yield verdict, transcript
                advance(len(batch), "")

    def _by_rule(
        self, verdict: GateVerdict, written: Transcript | None, duplicates: Duplicates, rated: dict[str, str]
    ) -> _Item:
        """Only what the rules let through can make a later conversation a duplicate."""
        if written is None:
            return verdict, None
        if not meaning.scores_of(written) and (twin := rated.get(exactly(written.messages))):
            verdict.reject("duplicate", f"it is the same as {twin}, which has feedback")
            return verdict, None
        leak, later = self._overlap.leak_in(written.messages), replace(verdict)
        transcript = self._sound_part(later, written)
        if transcript and later.structure:
            findings = meaning.by_rule(transcript, later.structure, self._settings.pass_score)
            later.meaning = {check: [finding] for check, finding in findings.items()}
            _reject_failures(later)
            if not self._judge:
                self._require_goal(later)
        if twin := duplicates.twin_of(written.messages, _name(verdict), remember=not leak and not later.gate):
            return replace(later, gate="duplicate", reason=twin), None
        return (replace(later, gate="overlap", reason=leak), None) if leak else (later, transcript)

    def _sound_part(self, verdict: GateVerdict, written: Transcript) -> Transcript | None:
        found = structure.examine(written.messages, written.labels.cut_off, bool(meaning.scores_of(written)))
        transcript = None
        try:
            transcript = paired(replace(written, messages=written.messages[: found.sound])) if found.sound else None
        except ValueError as error:
            found = Structure("quarantined", 0, found.defect or "unusable", found.reason or str(error))
        verdict.structure = found
        if transcript is None or (found.defect and not self._settings.keep_partial):
            verdict.reject("structure", found.reason)
            return None
        return transcript

    def _finish(self, verdict: GateVerdict, transcript: Transcript | None) -> _Item:
        if transcript is None or verdict.gate:
            return verdict, None
        verdict.labels = meaning.segments(transcript, self._settings.pass_score)
        by_rule = verdict.labels
        if self._judge:
            self._ask_judge(self._judge, verdict, transcript)
            self._require_goal(verdict)
        for runs in (by_rule, verdict.labels):
            for run, end in zip(runs, [*(run.start for run in runs[1:]), None], strict=True):
                for message in transcript.messages[run.start : end] if run.outcome == "failed" else ():
                    message |= {"weight": 0} if message["role"] == "assistant" else {}
        if not any(map(is_learned, transcript.messages)):
            verdict.reject("labels", "each of its runs of turns failed")
        return verdict, transcript

    def _require_goal(self, verdict: GateVerdict) -> None:
        if self._settings.require_goal and verdict.result("goal").result == "not evaluated":
            verdict.reject("meaning", "nothing says that its goal was reached")

    def _ask_judge(self, judge: GateJudge, verdict: GateVerdict, transcript: Transcript) -> None:
        verdict.judge, gate = judge.name, "meaning"
        try:
            for check, finding in judge.meaning(transcript).items():
                verdict.meaning[check].append(finding)
            _reject_failures(verdict)
            if not verdict.gate:
                gate = "labels"
                verdict.labels = judge.segments(transcript)
        except NoVerdict as silence:
            verdict.reject(gate, f"the judge gave no verdict: {silence}")


def _read(row: Row, pass_score: float) -> _Item:
    verdict, problem = GateVerdict(str(row.file), row.number), row.problem
    if not problem:
        try:
            written = as_written(row, orphans=True)
        except ValueError as error:
            problem = str(error)
        else:
            verdict.id = written.labels.id or fingerprint(written.messages)
            labels = written.labels.model_copy(update={"id": verdict.id, "pass_score": pass_score})
            return verdict, replace(written, labels=labels)
    verdict.structure = Structure("quarantined", 0, "unreadable", problem)
    verdict.reject("structure", problem)
    return verdict, None


def _name(verdict: GateVerdict) -> str:
    return f"{Path(verdict.file).name}, row {verdict.row}"


def _reject_failures(verdict: GateVerdict) -> None:
    for check in CHECKS:
        if (finding := verdict.result(check)).result == "fail":
            verdict.reject("meaning", f"{check} ({finding.by}): {finding.reason}")


def _count(verdict: GateVerdict, counts: dict[str, Counter[str]]) -> None:
    counts["gate"][verdict.gate or ""] += 1
    if verdict.structure:
        counts["structure"][verdict.structure.outcome] += 1
        counts["defects"].update(filter(None, [verdict.structure.defect]))
    for check in verdict.meaning:
        counts[check][verdict.result(check).result] += 1
