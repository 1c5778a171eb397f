# Its context is the root of the repository.
FROM rust:1.95-bookworm AS build
COPY . /source
RUN cargo install --locked --path /source --root /usr/local

FROM debian:bookworm-slim
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && useradd --system hydrofoil && install --directory --owner hydrofoil /data
COPY --from=build /usr/local/bin/hydrofoil /usr/local/bin/
USER hydrofoil
WORKDIR /data
ENTRYPOINT ["hydrofoil"]
