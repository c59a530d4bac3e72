-- A frozen sample of the journal's format version 1. Never edit it.
CREATE TABLE public.sftpost_counters (
    destination text NOT NULL,
    day text NOT NULL,
    value bigint NOT NULL
);
CREATE TABLE public.sftpost_deliveries (
    id bigint NOT NULL,
    sender bigint NOT NULL,
    request_id text,
    key text,
    key_scope bigint,
    fingerprint text,
    prefix text,
    state text NOT NULL,
    owner bigint,
    records bigint,
    rejected bigint,
    stamp text,
    ended bigint,
    keep_until bigint,
    cause text,
    detail text
);
CREATE TABLE public.sftpost_files (
    id bigint NOT NULL,
    place bigint NOT NULL,
    path text NOT NULL,
    turn bigint,
    bytes bigint NOT NULL,
    sha256 text NOT NULL,
    state text NOT NULL,
    owner bigint,
    decided text,
    intent text
);
CREATE TABLE public.sftpost_format (
    version integer NOT NULL
);
CREATE TABLE public.sftpost_leases (
    id bigint NOT NULL,
    expires bigint NOT NULL
);
CREATE TABLE public.sftpost_senders (
    id bigint NOT NULL,
    destination text NOT NULL,
    token text
);
CREATE TABLE public.sftpost_shares (
    delivery bigint NOT NULL,
    file bigint NOT NULL,
    records bigint NOT NULL,
    ranges text
);
INSERT INTO public.sftpost_counters VALUES ('partner', '', 2);
INSERT INTO public.sftpost_deliveries VALUES (3554692304653725696, 4680799989340979960, 'fb98d8a8ecc8-3', 'landed', 8189517404361041384, 'cd6513258efd8a140754d3769fa91f97', '', 'landed', NULL, 1, 0, '["2027-01-04T18:06:32.156147Z","5cd1bad646efe569e781e74540a4ff09",1,0]', 1735689601971350, 4889289601971350, NULL, NULL);
INSERT INTO public.sftpost_deliveries VALUES (3554692304850688000, 4680799989340979960, 'fb98d8a8ecc8-4', 'renamed', 2465380583543988201, 'd75e98fc6921b71645bc1cbad2841e93', '', 'landing', 3554692304607279104, 1, 0, '["2027-01-04T18:06:32.231946Z","530573a0fdea969b462ee466843e35af",2,0]', NULL, NULL, NULL, NULL);
INSERT INTO public.sftpost_files VALUES (3554692304754788352, 6177549825719591716, '1.ndjson', NULL, 9, '372f279dec24e545b8b362b351ad1e131e55611f5caf789e7fb5e92dfdb5a79c', 'landed', NULL, NULL, NULL);
INSERT INTO public.sftpost_files VALUES (3554692304872663040, 6177549825719591716, '2.ndjson', NULL, 9, 'c1a75f24b4d3ec8ec85ef9c26ab5262c89cf094faa3a7ba27ec60372b41d42e2', 'open', 3554692304607279104, NULL, '{"file":{"prefix":"","name":"2.ndjson","origin":2,"time":"2027-01-04T18:06:32.231946Z","random":"530573a0fdea969b462ee466843e35af","record_type":"","seq":2,"day_seq":0},"records":1,"keyed":true,"temporary":".2.ndjson.16432-3-515975416.tmp"}');
INSERT INTO public.sftpost_format VALUES (1);
INSERT INTO public.sftpost_leases VALUES (3554692304607279104, 1735689619868391);
INSERT INTO public.sftpost_senders VALUES (4680799989340979960, 'partner', NULL);
INSERT INTO public.sftpost_shares VALUES (3554692304653725696, 3554692304754788352, 1, '[[0,1]]');
INSERT INTO public.sftpost_shares VALUES (3554692304850688000, 3554692304872663040, 1, '[[0,1]]');
ALTER TABLE ONLY public.sftpost_counters
    ADD CONSTRAINT sftpost_counters_pkey PRIMARY KEY (destination, day);
ALTER TABLE ONLY public.sftpost_deliveries
    ADD CONSTRAINT sftpost_deliveries_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.sftpost_files
    ADD CONSTRAINT sftpost_files_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.sftpost_leases
    ADD CONSTRAINT sftpost_leases_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.sftpost_senders
    ADD CONSTRAINT sftpost_senders_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.sftpost_shares
    ADD CONSTRAINT sftpost_shares_pkey PRIMARY KEY (delivery, file);
CREATE UNIQUE INDEX deliveries_by_key ON public.sftpost_deliveries USING btree (key, key_scope) WHERE (key IS NOT NULL);
CREATE INDEX deliveries_by_request ON public.sftpost_deliveries USING btree (request_id, id);
CREATE INDEX deliveries_by_sender ON public.sftpost_deliveries USING btree (sender, id);
CREATE INDEX deliveries_by_state ON public.sftpost_deliveries USING btree (state, sender, id) WHERE (state <> 'landed'::text);
CREATE INDEX files_by_path ON public.sftpost_files USING btree (path, id);
CREATE INDEX open_files ON public.sftpost_files USING btree (place) WHERE (state = 'open'::text);
CREATE INDEX shares_by_file ON public.sftpost_shares USING btree (file);
