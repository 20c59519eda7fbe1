-- Failures are few, and the status page lists them. The state is CONNECTION_STATE_FAILED.
CREATE INDEX failed_connections ON connections (run, sequence) WHERE state = 5;
