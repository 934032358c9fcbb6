# Lockstep alone in an empty image, with the pg_dump that matches the nodes. The Rust image's C library
# must be no newer than the PostgreSQL image's.
ARG RUST_IMAGE=rust:1.100-bookworm
ARG POSTGRES_IMAGE=postgres:17-bookworm

FROM ${RUST_IMAGE} AS build
WORKDIR /src
COPY . .
RUN CARGO_PROFILE_RELEASE_STRIP=true cargo install --locked --path . --root /out

FROM ${POSTGRES_IMAGE} AS gather
COPY --from=build /out/bin/lockstep /image/bin/
COPY --from=build /etc/ssl/certs/ca-certificates.crt /image/etc/ssl/certs/
RUN cp /usr/lib/postgresql/*/bin/pg_dump /image/bin/ \
 && ldd /image/bin/* | grep -o '/[^ ]*\.so[^ ]*' | sort -u | xargs cp --parents --dereference --target-directory /image \
 && echo 'lockstep:x:6432:6432::/var/lib/lockstep:' > /image/etc/passwd \
 && install -d -m 1777 /image/tmp \
 && install -d -m 700 /data/lockstep

FROM scratch
COPY --from=gather /image /
COPY --from=gather --chown=6432:6432 /data /var/lib
USER 6432:6432
ENV PATH=/bin LOCKSTEP_CONFIG=/etc/lockstep/lockstep.toml
VOLUME /var/lib/lockstep
EXPOSE 6432 6480
HEALTHCHECK --interval=2s --start-period=60s CMD ["lockstep", "health", "--or-standby"]
ENTRYPOINT ["lockstep"]
CMD ["serve"]
