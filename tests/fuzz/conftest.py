import collections
import random

import pytest


@pytest.fixture
def fuzz(request, tmp_path):
    """Calls `attempt(random)` for its share of --fuzz-cases. It returns an outcome, or a list."""
    options = request.config.option

    def run(attempt, share):
        outcomes = collections.Counter()
        # A crash leaves no report, so the seed goes to a file first.
        with (tmp_path / "last-seed.txt").open("w", buffering=1) as trail:
            while (number := outcomes.total()) < share * options.fuzz_cases:
                seed = f"{request.node.name}/{options.fuzz_seed}/{number}"
                trail.seek(0)
                print(seed, file=trail)
                try:
                    found = attempt(random.Random(seed))
                except BaseException as error:
                    error.add_note(f"fuzzed with the seed {seed}")
                    raise
                outcomes.update([found] if isinstance(found, str) else found)
        print(f"\n{request.node.name}: {outcomes.total()} cases, {dict(outcomes)}")
        return outcomes

    return run
