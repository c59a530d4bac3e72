-- sources.sqlite in format version 1. Frozen: later releases must read it as it is.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE entries (
    id INTEGER PRIMARY KEY, run INTEGER REFERENCES runs ON DELETE CASCADE, kind TEXT, body BLOB
);
INSERT INTO "entries" VALUES(1,1,'failure',CAST('{"path":"watched/failed.csv","state":"failed","size":6,"records":0,"rejected":0,"error":"the row on line 2 has a quote that is never closed; inside a quoted cell, a quote is written \"\"; if quotes are ordinary characters here, set `quoted: false` on the source"}' AS BLOB));
INSERT INTO "entries" VALUES(2,1,'row',CAST('{"file":"watched/read é.csv","cause":"line 3 has 2 cells, not 1; a cell that holds the delimiter needs quotes; maxErrorCount lets such rows be left out","line":3,"record":2,"field":null,"text":"2,3"}' AS BLOB));
INSERT INTO "entries" VALUES(3,1,'file',CAST('{"path":"watched/read é.csv","state":"read","size":9,"records":1,"rejected":1,"error":null}' AS BLOB));
INSERT INTO "entries" VALUES(4,2,'file',CAST('{"path":"tailed/a.csv","state":"read","size":19,"records":1,"rejected":0,"error":null}' AS BLOB));
INSERT INTO "entries" VALUES(5,4,'load',CAST('{"control_file":"loaded/ctl/a.ctl","state":"loaded","table":"stores","upload_filename":"a.csv","run_task_job":"job","user_name":"acme","files":["loaded/a.csv"],"records":1,"rejected":1,"error":null}' AS BLOB));
INSERT INTO "entries" VALUES(6,4,'row',CAST('{"file":"loaded/a.csv","cause":"expected int64, a whole number such as -42","line":3,"record":2,"field":"id","text":"x"}' AS BLOB));
INSERT INTO "entries" VALUES(7,4,'file',CAST('{"path":"loaded/a.csv","state":"read","size":8,"records":1,"rejected":1,"error":null}' AS BLOB));
CREATE TABLE marks (source TEXT, path BLOB, mark BLOB, PRIMARY KEY (source, path)) WITHOUT ROWID;
INSERT INTO "marks" VALUES('loaded',CAST('loaded/a.csv' AS BLOB),CAST('{"size":8,"modified":1600000000,"state":"read","time":1798988012.8181875,"fingerprint":"6Eg1N16UC3/Q8o8yV417Gw=="}' AS BLOB));
INSERT INTO "marks" VALUES('loaded',CAST('loaded/ctl/a.ctl' AS BLOB),CAST('{"size":92,"modified":1600000000,"state":"read","time":1798988012.8205123,"fingerprint":"K5matNo+xSYZYuEVPvWtkg=="}' AS BLOB));
INSERT INTO "marks" VALUES('skipped',CAST('skipped/a.csv' AS BLOB),CAST('{"size":5,"modified":1600000000,"state":"skipped"}' AS BLOB));
INSERT INTO "marks" VALUES('tailed',CAST('tailed/a.csv' AS BLOB),CAST('{"size":19,"modified":1600000000,"state":"read","time":1798988012.6283383,"position":{"offset":15,"line":3,"count":1,"names":["id","city"],"delimiter":";"},"fingerprint":"Y73DEHIEKkLnU3ClDYyhWw=="}' AS BLOB));
INSERT INTO "marks" VALUES('watched',CAST('watched/begun.csv' AS BLOB),CAST('{"size":7,"modified":1600000000.0,"state":"partial","position":{"offset":5,"line":3,"count":1,"names":["id"],"delimiter":","}}' AS BLOB));
INSERT INTO "marks" VALUES('watched',CAST('watched/failed.csv' AS BLOB),CAST('{"size":6,"modified":1600000000,"state":"failed"}' AS BLOB));
INSERT INTO "marks" VALUES('watched',CAST('watched/read é.csv' AS BLOB),CAST('{"size":9,"modified":1600000000,"state":"read","time":1798988012.5337746,"fingerprint":"pTHuSP7bbhbHgvmEE08wVg=="}' AS BLOB));
CREATE TABLE runs (id INTEGER PRIMARY KEY AUTOINCREMENT, source TEXT, shelf TEXT, body BLOB);
INSERT INTO "runs" VALUES(1,'watched','failed',CAST('{"id":1,"trigger":"pull","state":"failed","started":"2027-01-03T14:53:32.440474Z","finished":"2027-01-03T14:53:32.538453Z","files_read":1,"files_failed":1,"loads_failed":0,"records":1,"records_rejected":1,"error":null,"warnings":[]}' AS BLOB));
INSERT INTO "runs" VALUES(2,'tailed','succeeded',CAST('{"id":2,"trigger":"pull","state":"succeeded","started":"2027-01-03T14:53:32.538642Z","finished":"2027-01-03T14:53:32.630852Z","files_read":1,"files_failed":0,"loads_failed":0,"records":1,"records_rejected":0,"error":null,"warnings":[]}' AS BLOB));
INSERT INTO "runs" VALUES(3,'skipped','succeeded',CAST('{"id":3,"trigger":"pull","state":"succeeded","started":"2027-01-03T14:53:32.630949Z","finished":"2027-01-03T14:53:32.716697Z","files_read":0,"files_failed":0,"loads_failed":0,"records":0,"records_rejected":0,"error":null,"warnings":[]}' AS BLOB));
INSERT INTO "runs" VALUES(4,'loaded','loads',CAST('{"id":4,"trigger":"pull","state":"succeeded","started":"2027-01-03T14:53:32.716793Z","finished":"2027-01-03T14:53:32.820736Z","files_read":1,"files_failed":0,"loads_failed":0,"records":1,"records_rejected":1,"error":null,"warnings":[]}' AS BLOB));
INSERT INTO "runs" VALUES(5,'watched','running',CAST('{"id":5,"trigger":"poll","state":"running","started":"2027-01-03T14:53:32.820949Z","finished":null,"files_read":0,"files_failed":0,"loads_failed":0,"records":0,"records_rejected":0,"error":null,"warnings":[]}' AS BLOB));
CREATE TABLE sources (source TEXT PRIMARY KEY, settings TEXT NOT NULL);
INSERT INTO "sources" VALUES('watched','c31798cadace8902b42e4c4027905e203f91bae46330d4af70bb7730aa1b50c6');
INSERT INTO "sources" VALUES('tailed','1666616b1d51f40cb24a9c05d868378861a1f0cdf0d9c6649cdfaa123fa78c2d');
INSERT INTO "sources" VALUES('skipped','9b6594c78a5ef877462f3617fdaf4925de0be103998edad1e813db2d1012ddad');
INSERT INTO "sources" VALUES('loaded','23da020868d4d427974074e050edaf0a6898f7627ad14a09cdf88944400e7184');
CREATE INDEX runs_by_shelf ON runs (source, shelf, id);
CREATE INDEX runs_by_source ON runs (source, id);
CREATE INDEX entries_by_run ON entries (run, kind);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('runs',5);
COMMIT;
