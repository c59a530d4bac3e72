-- A frozen sample of the journal's format version 1. Never edit it.
BEGIN TRANSACTION;
CREATE TABLE sftpost_counters (
    destination TEXT NOT NULL,
    day TEXT NOT NULL,
    value BIGINT NOT NULL,
    PRIMARY KEY (destination, day)
);
INSERT INTO "sftpost_counters" VALUES('partner','',2);
CREATE TABLE sftpost_deliveries (
    id INTEGER NOT NULL,
    sender BIGINT NOT NULL,
    request_id TEXT,
    "key" TEXT,
    key_scope BIGINT,
    fingerprint TEXT,
    prefix TEXT,
    state TEXT NOT NULL,
    owner BIGINT,
    records BIGINT,
    rejected BIGINT,
    stamp TEXT,
    ended BIGINT,
    keep_until BIGINT,
    cause TEXT,
    detail TEXT,
    PRIMARY KEY (id)
);
INSERT INTO "sftpost_deliveries" VALUES(3554692301135077376,4680799989340979960,'fb98d8a8ecc8-1','landed',8189517404361041384,'cd6513258efd8a140754d3769fa91f97','','landed',NULL,1,0,'["2027-01-04T18:06:30.524349Z","2ffe109a40dd78c85eb2626203c9c21e",1,0]',1735689600301374,4889289600301374,NULL,NULL);
INSERT INTO "sftpost_deliveries" VALUES(3554692301426151424,4680799989340979960,'fb98d8a8ecc8-2','renamed',2465380583543988201,'d75e98fc6921b71645bc1cbad2841e93','','landing',3554692301112299520,1,0,'["2027-01-04T18:06:30.554535Z","b825daa81f045e3474b577e5095c8930",2,0]',NULL,NULL,NULL,NULL);
CREATE TABLE sftpost_files (
    id INTEGER NOT NULL,
    place BIGINT NOT NULL,
    path TEXT NOT NULL,
    turn BIGINT,
    bytes BIGINT NOT NULL,
    sha256 TEXT NOT NULL,
    state TEXT NOT NULL,
    owner BIGINT,
    decided TEXT,
    intent TEXT,
    PRIMARY KEY (id)
);
INSERT INTO "sftpost_files" VALUES(3554692301395206144,6177549825719591716,'1.ndjson',NULL,9,'372f279dec24e545b8b362b351ad1e131e55611f5caf789e7fb5e92dfdb5a79c','landed',NULL,NULL,NULL);
INSERT INTO "sftpost_files" VALUES(3554692301434990592,6177549825719591716,'2.ndjson',NULL,9,'c1a75f24b4d3ec8ec85ef9c26ab5262c89cf094faa3a7ba27ec60372b41d42e2','open',3554692301112299520,NULL,'{"file":{"prefix":"","name":"2.ndjson","origin":2,"time":"2027-01-04T18:06:30.554535Z","random":"b825daa81f045e3474b577e5095c8930","record_type":"","seq":2,"day_seq":0},"records":1,"keyed":true,"temporary":".2.ndjson.16432-1-953686680.tmp"}');
CREATE TABLE sftpost_format (
    version INTEGER NOT NULL
);
INSERT INTO "sftpost_format" VALUES(1);
CREATE TABLE sftpost_leases (
    id INTEGER NOT NULL,
    expires BIGINT NOT NULL,
    PRIMARY KEY (id)
);
INSERT INTO "sftpost_leases" VALUES(3554692301112299520,1735689618154049);
CREATE TABLE sftpost_senders (
    id INTEGER NOT NULL,
    destination TEXT NOT NULL,
    token TEXT,
    PRIMARY KEY (id)
);
INSERT INTO "sftpost_senders" VALUES(4680799989340979960,'partner',NULL);
CREATE TABLE sftpost_shares (
    delivery BIGINT NOT NULL,
    file BIGINT NOT NULL,
    records BIGINT NOT NULL,
    ranges TEXT,
    PRIMARY KEY (delivery, file)
)
 WITHOUT ROWID

;
INSERT INTO "sftpost_shares" VALUES(3554692301135077376,3554692301395206144,1,'[[0,1]]');
INSERT INTO "sftpost_shares" VALUES(3554692301426151424,3554692301434990592,1,'[[0,1]]');
CREATE INDEX deliveries_by_sender ON sftpost_deliveries (sender, id);
CREATE INDEX deliveries_by_request ON sftpost_deliveries (request_id, id);
CREATE UNIQUE INDEX deliveries_by_key ON sftpost_deliveries ("key", key_scope) WHERE key IS NOT NULL;
CREATE INDEX deliveries_by_state ON sftpost_deliveries (state, sender, id) WHERE state <> 'landed';
CREATE INDEX files_by_path ON sftpost_files (path, id);
CREATE INDEX open_files ON sftpost_files (place) WHERE state = 'open';
CREATE INDEX shares_by_file ON sftpost_shares (file);
COMMIT;
