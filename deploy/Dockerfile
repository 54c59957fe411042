# One image for workers, the API and `perdure check`. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t perdure-app:1 .

FROM python:3.13-slim AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY protocol protocol
COPY store store
COPY strategies strategies
COPY workflows workflows
COPY activities activities
COPY worker worker
COPY perdure perdure
COPY deploy/app/requirements.txt ./
RUN python -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir -c constraints.txt -r requirements.txt \
        ".[anthropic,api,google,mcp,otel,postgres,s3]"

FROM python:3.13-slim
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin perdure
COPY --from=build /opt/venv /opt/venv
WORKDIR /app
COPY deploy/app ./
ENV PATH="/opt/venv/bin:$PATH" PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
# With no shell in between, SIGTERM reaches the worker and running steps get to finish.
ENTRYPOINT ["perdure"]
CMD ["worker", "app.py"]
