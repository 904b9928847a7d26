# No Docker engine has built or run this file. docs/deploying.md says what has been checked.
ARG BASE=python:3.11-slim-bookworm

FROM $BASE AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make
WORKDIR /src
COPY pyproject.toml constraints.txt CMakeLists.txt README.md LICENSE ./
COPY csrc csrc
COPY src src
# Such as "multimodal,nats".
ARG EXTRAS=""
RUN python -m venv /opt/baton \
    && /opt/baton/bin/pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}"

FROM $BASE
ARG EXTRAS=""
# Triton, which comes with torch, compiles C when it first runs a kernel.
RUN case "$EXTRAS" in *torch* | *multimodal*) compiler="gcc libc6-dev" ;; esac \
    && apt-get update \
    && apt-get install --yes --no-install-recommends tini $compiler \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /cache --no-create-home baton \
    && install --directory --owner baton --group baton /cache
COPY --from=build /opt/baton /opt/baton
ENV PATH=/opt/baton/bin:$PATH HOME=/cache XDG_CACHE_HOME=/cache BATON_HOST=0.0.0.0
USER 10001
WORKDIR /cache
# Downloads and packed weights.
VOLUME /cache
EXPOSE 8000
# The certificate is for the server's public name, so this probe of loopback cannot verify it.
HEALTHCHECK --start-period=30m --timeout=5s CMD ["python", "-c", \
    "import http.client as h, os, ssl; \
at = '127.0.0.1', int(os.environ.get('BATON_PORT', 8000)); \
c = h.HTTPSConnection(*at, context=ssl._create_unverified_context()) \
if os.environ.get('BATON_SSL_CERTFILE') else h.HTTPConnection(*at); \
c.request('GET', '/ready'); raise SystemExit(c.getresponse().status != 200)"]
# As process 1, Baton would ignore SIGTERM during a download, and reap no dead worker's children.
ENTRYPOINT ["tini", "--", "baton"]
CMD ["serve"]
