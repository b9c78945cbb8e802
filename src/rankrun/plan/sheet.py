"""The worksheet on which rules write one node's settings. Precedence is decided here and nowhere else."""

from __future__ import annotations

from rankrun.plan.model import Finding, Node, NodePlan, RankPlan, Setting
from rankrun.plan.names import SETTABLE


class Sheet:
    def __init__(self, node: Node, first_rank: int, count: int) -> None:
        self.node = node
        self.name, self.facts, self.options = node.name, node.facts, node.options
        self.ranks = [RankPlan(first_rank + local, local, {}) for local in range(count)]
        self.findings: list[Finding] = []
        self.settings = {
            name: Setting(value, source, "given with -x" if source == "flag" else "given in rankrun.toml")
            for name, (value, source) in node.options.env.items()
        }

    def given(self, name: str) -> Setting | None:
        """The value that someone other than rankrun chose, if any."""
        if name in self.options.env:
            return self.settings[name]
        if name in self.facts.env:
            return Setting(self.facts.env[name], "environment", "inherited")
        return None

    def derive(self, name: str, value: str, reason: str, option: str | None = None) -> Setting:
        """Set a variable unless it has been given. With `option`, the value follows from that option if it was used."""
        given = self.given(name)
        source = self.options.sources.get(option or "", "derived")
        if given and (source == "derived" or _RANKING.index(given.source) <= _RANKING.index(source)):
            if given.value != value:
                given = given._replace(reason=f"{given.reason}; rankrun would choose {value}")
            self.settings[name] = given
        else:
            if given and given.value != value:
                self.note("setting.replaced", f"{name}={given.value} is replaced by {value}: {reason}")
            self.set(name, value, reason, source)
        return self.settings[name]

    def set(self, name: str, value: str, reason: str, source: str = "derived") -> None:
        assert name in SETTABLE, name
        self.settings[name] = Setting(value, source, reason)

    def set_for(self, rank: RankPlan, name: str, value: str, reason: str, source: str = "derived") -> None:
        assert name in SETTABLE, name
        rank.settings[name] = Setting(value, source, reason)

    def note(self, id: str, message: str, fix: str = "") -> None:
        self.findings.append(Finding(id, "info", [self.name], message, fix))

    def warn(self, id: str, message: str, fix: str) -> None:
        self.findings.append(Finding(id, "warning", [self.name], message, fix))

    def refuse(self, id: str, message: str, fix: str) -> None:
        self.findings.append(Finding(id, "error", [self.name], message, fix))

    def finished(self) -> NodePlan:
        return NodePlan(self.name, self.settings, self.ranks)


_RANKING = ("flag", "config", "environment", "site")
