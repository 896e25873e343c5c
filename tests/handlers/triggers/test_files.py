import asyncio
import contextlib
import shutil

import anyio
import pytest

from reactor import BuildError
from reactor_handlers.triggers import files

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


def watch(inbox, quiet=0.05):
    return contextlib.aclosing(files(inbox, lambda path: path.name, pattern="*.csv", quiet=quiet))


async def test_files_fire_that_were_there_that_arrive_and_that_come_in_a_folder(inbox, tmp_path):
    for name in (".hidden.csv", "notes.txt", "old.CSV"):
        (inbox / name).write_bytes(b"1")
    with contextlib.suppress(OSError):  # Windows may allow no links.
        (inbox / "link.csv").symlink_to(inbox / "notes.txt")
    async with watch(inbox) as arrivals:
        assert (await anext(arrivals)).text == "old.CSV"
        (inbox / "new.csv").write_bytes(b"2")
        assert (await anext(arrivals)).text == "new.csv"
        (tmp_path / "batch").mkdir()
        (tmp_path / "batch" / "inner.csv").write_bytes(b"3")
        (tmp_path / "batch").rename(inbox / "batch")
        assert (await anext(arrivals)).text == "inner.csv"


async def test_the_id_changes_with_the_content_and_not_with_a_restart_or_a_second_copy(inbox):
    ids = []
    for content in (b"one", b"one", b"two"):
        (inbox / "a.csv").write_bytes(content)
        async with watch(inbox) as arrivals:
            ids.append((await anext(arrivals)).id)
    assert ids[0] == ids[1] != ids[2]


async def test_a_file_still_being_written_does_not_fire(inbox):
    async with watch(inbox, quiet=0.6) as arrivals:
        first = asyncio.ensure_future(anext(arrivals))
        with (inbox / "a.csv").open("wb", buffering=0) as file:
            for _ in range(30):
                file.write(b"row\n")
                await anyio.sleep(0.04)
        assert not first.done()
        assert (await first).text == "a.csv"


def test_a_missing_folder_is_refused_at_once(tmp_path):
    with pytest.raises(BuildError, match="no such folder"):
        files(tmp_path / "missing")


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: path.rename(path.with_name("old"))])
async def test_a_folder_that_is_replaced_is_still_watched(tmp_path, remove):
    inbox = tmp_path / "inbox"
    inbox.mkdir()
    async with contextlib.aclosing(files(inbox, lambda path: path.name, quiet=0.05)) as firings:
        for name in ("first", "second", "third"):
            (inbox / name).touch()
            with anyio.fail_after(10):
                assert (await anext(firings)).text == name
            if name == "first":
                remove(inbox)
                inbox.mkdir()
