FROM python:3.11-slim AS build

WORKDIR /src
# The libraries come first, so that a change to app/ reuses their layer.
COPY requirements.txt ./
RUN python -m venv /opt/sftpost \
    && /opt/sftpost/bin/pip install --no-cache-dir --requirement requirements.txt
COPY pyproject.toml README.md ./
COPY app app
RUN /opt/sftpost/bin/pip install --no-cache-dir --no-deps . \
    && /opt/sftpost/bin/pip check


FROM python:3.11-slim

COPY --from=build /opt/sftpost /opt/sftpost
# For the journal and the sources' state; if it is read-only, the journal is kept in memory.
# Group 0 may write too, for platforms that assign an arbitrary UID.
RUN mkdir -p /var/lib/sftpost \
    && chown 10001:0 /var/lib/sftpost \
    && chmod 770 /var/lib/sftpost
WORKDIR /var/lib/sftpost
# Whole files are spooled in TMPDIR. As a volume, it is writable and on disk with --read-only too.
VOLUME /var/tmp

# The SSH library asks for USER and HOME, which a UID without a passwd entry does not have.
ENV PATH="/opt/sftpost/bin:$PATH" \
    USER=sftpost \
    HOME=/var/lib/sftpost \
    TMPDIR=/var/tmp \
    SFTPOST_CONFIG=/etc/sftpost/config.yaml \
    SFTPOST_HOST=0.0.0.0 \
    SFTPOST_PORT=8080
USER 10001:0
# 2222 is for the hosted SFTP server, which runs only if a source has type hosted.
EXPOSE 8080 2222

HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['SFTPOST_PORT'])); c.request('GET', '/healthz'); sys.exit(c.getresponse().status != 200)"]

ENTRYPOINT ["sftpost"]
CMD ["serve"]
