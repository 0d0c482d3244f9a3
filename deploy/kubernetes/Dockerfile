# The image that the manifests run. Put a built `belljar` beside this file.
FROM debian:12-slim
COPY belljar /usr/local/bin/
ENV HOME=/home/belljar
# Build the kernel and the default image now, so that a pod starts its first guest without delay.
RUN useradd --create-home --uid 1000 belljar \
    && apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates git npm openssh-client \
    && belljar setup --yes \
    && chown -R belljar: "$HOME"
USER 1000
ENTRYPOINT ["belljar"]
