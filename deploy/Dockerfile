# From the repository's root: docker build --file deploy/Dockerfile --tag capq .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
ARG EXTRAS=kubernetes,otel,postgres
# Only this stage has the compiler. A base without apt must bring its own.
RUN command -v cc || (apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev)
WORKDIR /source
COPY . .
# The constraints are the versions that the tests ran with.
RUN python -m venv /opt/capq \
 && /opt/capq/bin/pip install --no-cache-dir --constraint requirements-dev.txt ".[${EXTRAS}]" \
 && /opt/capq/bin/pip uninstall --yes pip

FROM ${BASE}
COPY --from=build /opt/capq /opt/capq
ENV PATH=/opt/capq/bin:$PATH XDG_STATE_HOME=/var/lib
# A new volume that is mounted here takes this owner, and so can hold the store.
RUN install -d -o 65532 -g 65532 -m 700 /var/lib/capq
# A number, or Kubernetes could not tell that it is not root.
USER 65532:65532
EXPOSE 7770 7771 7772
ENTRYPOINT ["capq"]
CMD ["--help"]
