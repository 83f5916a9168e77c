import collections
import random

import pytest


@pytest.fixture
def fuzz(request, tmp_path):
    """Calls `attempt(random)` for its share of --fuzz-cases, and counts the outcomes it returns."""
    options = request.config.option

    def run(attempt, share):
        outcomes = collections.Counter()
        # A crash leaves no report, so the seed goes to a file first.
        with (tmp_path / "last-seed.txt").open("w", buffering=1) as trail:
            for number in range(round(share * options.fuzz_cases)):
                seed = f"{request.node.name}/{options.fuzz_seed}/{number}"
                trail.seek(0)
                print(seed, file=trail)
                try:
                    outcomes[attempt(random.Random(seed))] += 1
                except BaseException as error:
                    error.add_note(f"fuzzed with the seed {seed}")
                    raise
        print(f"\n{request.node.name}: {outcomes.total()} cases, {dict(outcomes)}")
        return outcomes

    return run
