"""What a variant's manifest lists by position. The plans of all its buckets share one listing."""

from dataclasses import dataclass, field, replace

from graphkiln.runtime.format.manifest import CheckText, KernelInfo


@dataclass
class Listing:
    kernels: list[KernelInfo] = field(default_factory=list)
    checks: list[CheckText] = field(default_factory=list)

    def add_kernel(self, info: KernelInfo, stream: int) -> int:
        self.kernels.append(replace(info, stream=stream))
        return len(self.kernels) - 1

    def add_check(self, text: CheckText) -> int:
        self.checks.append(text)
        return len(self.checks) - 1

    def find_or_add_check(self, text: CheckText) -> int:
        return self.checks.index(text) if text in self.checks else self.add_check(text)
