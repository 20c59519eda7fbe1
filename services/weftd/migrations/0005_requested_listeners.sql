-- The weft.v1.Listener that a call with a request_id asked for, which a retry must repeat.
ALTER TABLE listeners ADD COLUMN requested BLOB NOT NULL DEFAULT x'';
