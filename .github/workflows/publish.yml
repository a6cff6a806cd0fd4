# On a tag such as v0.1.0, push the image and the chart to the OCI registry that the repository
# variable REGISTRY names, as HOST/OWNER.
name: Publish
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
  packages: write
jobs:
  publish:
    runs-on: ubuntu-latest
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - uses: azure/setup-helm@v4
      - name: Log in
        env:
          LOGIN: ${{ secrets.REGISTRY_USER || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          : "${REGISTRY:?set the repository variable REGISTRY}"
          docker login "${REGISTRY%%/*}" -u "$LOGIN" --password-stdin <<<"$PASSWORD"
          helm registry login "${REGISTRY%%/*}" -u "$LOGIN" --password-stdin <<<"$PASSWORD"
      - name: Push
        run: |
          version=${GITHUB_REF_NAME#v}
          docker buildx build --platform linux/amd64,linux/arm64 --push -t "$REGISTRY/stoker:$version" .
          sed -i "s|repository: stoker$|repository: $REGISTRY/stoker|" charts/stoker/values.yaml
          helm package charts/stoker --version "$version" --app-version "$version"
          helm push "stoker-$version.tgz" "oci://$REGISTRY/charts"
