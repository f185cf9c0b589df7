# docker buildx build --platform linux/amd64,linux/arm64 --tag REGISTRY/rankwarden:0.1.0 --push .
#
# This runs hack/image.py, which makes the image for tests and releases, on any system with Docker.
# It cross-compiles, and the last stage runs nothing, so no emulator is needed.

FROM --platform=$BUILDPLATFORM rust:1.95.0-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv
WORKDIR /source
COPY rust-toolchain.toml .
RUN rustup target add x86_64-unknown-linux-gnu aarch64-unknown-linux-gnu
COPY . .
ARG TARGETARCH
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,target=/source/target,sharing=locked \
    rm -rf target/image-base && hack/image.py --arch "$TARGETARCH" --output /image.tar
RUN mkdir /root-folder && tar -xOf /image.tar layer.tar | tar -xp -C /root-folder

# hack/image.py reads the settings below. Add files there, not here.
FROM scratch
COPY --from=build /root-folder /
ENV PATH=/usr/local/bin
# Where the driver's libraries are mounted for `check`: on GKE, and by NVIDIA's runtime.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/lib64
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/rankwarden"]
