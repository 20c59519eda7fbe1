CREATE TABLE audit (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT,
    -- The permission that the call used, or 'denied'. Each class is pruned by itself.
    class TEXT NOT NULL,
    -- Counts the records of one class.
    place INTEGER NOT NULL,
    caller TEXT NOT NULL,
    -- A weft.v1.AuditRecord.
    record BLOB NOT NULL
) STRICT;

CREATE INDEX audit_by_class ON audit (class, place);
CREATE INDEX audit_by_caller ON audit (caller, sequence);
