from tests.compatibility.listing import LISTING, facts

LISTED = set(LISTING.read_text(encoding="utf-8").splitlines())


def test_nothing_public_has_gone_or_changed():
    assert LISTED - set(facts()) == set()


def test_nothing_is_public_without_being_listed():
    assert set(facts()) - LISTED == set(), "run: python -m tests.compatibility.listing"
