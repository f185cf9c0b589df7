# docker buildx build --platform linux/amd64,linux/arm64 --tag REGISTRY/rankwarden:0.1.0 --push .
#
# It cross-compiles, and the last stage runs nothing, so no emulator is needed.

FROM --platform=$BUILDPLATFORM docker.io/library/rust:1.95-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv
RUN rustup target add x86_64-unknown-linux-gnu aarch64-unknown-linux-gnu
WORKDIR /source
COPY . .
ARG TARGETARCH
# The binary is also copied into users' trainer images, so it is linked against an old glibc.
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,target=/source/target,sharing=locked \
    hack/package.py archive --arch "$TARGETARCH" --output /dist
RUN mkdir /unpacked && tar -xzf /dist/*.tar.gz --strip-components=1 -C /unpacked

# It has the C library that the binary and NVIDIA's driver need, and authorities for object stores.
FROM gcr.io/distroless/base-debian12:nonroot
COPY --from=build /unpacked/bin/rankwarden /usr/local/bin/rankwarden
COPY --from=build /unpacked/share/doc/rankwarden /usr/share/doc/rankwarden
# Where the driver's libraries are mounted for `check`: on GKE, and by NVIDIA's runtime.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/lib64
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/rankwarden"]
