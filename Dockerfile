FROM python:3.11-slim

# bubblewrap is for `sandbox`, where the container is allowed user namespaces.
# git is for the example's mcp-server-git. Install your own servers in its place.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap git \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
RUN pip install --no-cache-dir --constraint /src/requirements.lock "/src[otel,scripts,search]" \
        mcp-server-git mcp-server-time \
    && mkdir /app \
    && cp -r /src/examples /app \
    && rm -rf /src

RUN useradd --create-home --uid 10001 toolq
USER 10001
WORKDIR /app

CMD ["toolq", "--help"]
