"""ASE's databases, opened for reading alone. ASE itself opens them for writing."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path

from ase import Atoms
from ase.db.core import Database
from ase.db.jsondb import JSONDatabase
from ase.db.sqlite import SQLite3Database

from mlip_muon.errors import InputError

TRUNCATED = "the database lacks its end. It is truncated: copy it again."


def read_database(path: Path) -> Iterator[Atoms]:
    """The units in the database's metadata go with each row."""
    with _open(path.absolute()) as database:
        units = None
        for row in database.select():
            if units is None:  # ASE has no metadata before the first row
                units = {k: v for k, v in database.metadata.items() if "unit" in k.lower()}
            atoms = row.toatoms(add_additional_information=True)
            atoms.info = units | atoms.info
            yield atoms


def _open(path: Path) -> AbstractContextManager[Database]:
    if path.suffix.lower() == ".json":
        return nullcontext(JSONDatabase(str(path), use_lock_file=False))
    if path.suffix.lower() == ".aselmdb":
        return _open_lmdb(path)
    if path.stat().st_size % 512:  # SQLite would fill in zeros
        raise InputError(TRUNCATED)
    return _ReadOnlySQLite(str(path), use_lock_file=False)


class _ReadOnlySQLite(SQLite3Database):
    def _connect(self) -> sqlite3.Connection:
        path = Path(str(self.filename)).resolve()
        with path.open("rb") as file:
            has_log = file.read(19)[18:] == b"\2"  # the header's mark of write-ahead logging
        # Even a reader makes the log's files. Where they are absent, nobody is writing.
        is_still = has_log and not Path(f"{path}-wal").exists()
        address = f"{path.as_uri()}?mode=ro&immutable={int(is_still)}"
        connection = sqlite3.connect(address, timeout=20, uri=True)
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name='systems'").fetchone():
            connection.close()
            raise InputError("it is no database of ASE's. Convert it to extended XYZ.")
        return connection


def _open_lmdb(path: Path) -> AbstractContextManager[Database]:
    try:
        import lmdb
        from ase_db_backends.aselmdb import LMDBDatabase
    except ImportError:
        raise InputError(
            'reading .aselmdb needs the extra lmdb. In a clone, run pip install ".[lmdb]".'
        ) from None
    # The file is mapped into memory, so to read past its end would kill the process.
    with lmdb.open(str(path), subdir=False, readonly=True, lock=False) as mapped:
        if (mapped.info()["last_pgno"] + 1) * mapped.stat()["psize"] > path.stat().st_size:
            raise InputError(TRUNCATED)
    return closing(LMDBDatabase(path, use_lock_file=False, readonly=True))
