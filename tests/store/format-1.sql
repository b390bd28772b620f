-- A store in format 1, in SQLite's SQL. The comments have what PostgreSQL needs more. Never edit it.
CREATE TABLE capq_version (version_num VARCHAR(32) NOT NULL, PRIMARY KEY (version_num));
CREATE TABLE capq_state (id INTEGER NOT NULL, roster_changes BIGINT NOT NULL, PRIMARY KEY (id));
CREATE TABLE capq_usage (
  period TEXT /* COLLATE "C" */ NOT NULL, start BIGINT NOT NULL, tenant TEXT /* COLLATE "C" */ NOT NULL,
  key TEXT /* COLLATE "C" */ NOT NULL, model TEXT /* COLLATE "C" */ NOT NULL, pool TEXT /* COLLATE "C" */ NOT NULL,
  requests BIGINT NOT NULL, prompt_tokens BIGINT NOT NULL, cached_tokens BIGINT NOT NULL,
  output_tokens BIGINT NOT NULL, estimated_requests BIGINT NOT NULL, spend DOUBLE /* PRECISION */ NOT NULL,
  PRIMARY KEY (period, start, tenant, key, model, pool)
) WITHOUT ROWID;
CREATE TABLE capq_marks (session TEXT NOT NULL, serial BIGINT NOT NULL, written_at BIGINT NOT NULL, PRIMARY KEY (session));
CREATE INDEX ix_capq_marks_written_at ON capq_marks (written_at);
CREATE TABLE capq_tenants (name TEXT NOT NULL, settings TEXT, change BIGINT NOT NULL, PRIMARY KEY (name));
CREATE INDEX ix_capq_tenants_change ON capq_tenants (change);
CREATE TABLE capq_keys (
  id TEXT NOT NULL, hash TEXT NOT NULL, shard INTEGER NOT NULL, tenant TEXT NOT NULL, label TEXT NOT NULL,
  created_at BIGINT NOT NULL, expires_at BIGINT NOT NULL, revoked_at BIGINT NOT NULL, last_used_at BIGINT NOT NULL,
  change BIGINT NOT NULL, PRIMARY KEY (id), UNIQUE (hash)
);
CREATE INDEX ix_capq_keys_change ON capq_keys (change);
CREATE INDEX ix_capq_keys_shard ON capq_keys (shard);
CREATE INDEX ix_capq_keys_tenant ON capq_keys (tenant);
CREATE TABLE capq_pins (
  key TEXT NOT NULL, replica TEXT NOT NULL, tenant TEXT NOT NULL, written_at BIGINT NOT NULL, PRIMARY KEY (key)
);
CREATE INDEX ix_capq_pins_written_at ON capq_pins (written_at);
CREATE TABLE capq_replicas (
  url TEXT NOT NULL, learned_slots BIGINT NOT NULL, written_at BIGINT NOT NULL, PRIMARY KEY (url)
);

INSERT INTO capq_version VALUES ('1');
INSERT INTO capq_state VALUES (1, 5);
INSERT INTO capq_usage VALUES
  ('hour', 1799067600, 'search', 'key_1', 'coder', 'gpus', 3, 300, 100, 60, 1, 0.25),
  ('day', 1799020800, 'search', 'key_1', 'coder', 'gpus', 3, 300, 100, 60, 1, 0.25),
  ('month', 1798761600, 'search', 'key_1', 'coder', 'gpus', 3, 300, 100, 60, 1, 0.25);
INSERT INTO capq_marks VALUES ('session-1', 3, 1799067700);
INSERT INTO capq_tenants VALUES ('search', '{"budget":{"spend":500.0,"per":"week"}}', 1), ('gone', NULL, 5);
INSERT INTO capq_keys VALUES
  ('key_1', '0707070707070707070707070707070707070707070707070707070707070707', 7, 'search', 'ci', 1799060000, 1899060000, 0, 1799067700, 2),
  ('key_2', '0808080808080808080808080808080808080808080808080808080808080808', 8, 'gone', '', 1799060000, 0, 1799060100, 0, 4);
INSERT INTO capq_pins VALUES ('ffffffffffffff01', 'http://gpu-1:8000', 'search', 1799067700);
INSERT INTO capq_replicas VALUES ('http://gpu-1:8000', 12, 1799067700);
