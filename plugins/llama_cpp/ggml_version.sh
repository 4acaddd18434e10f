#!/bin/sh
# Prints the version of the ggml in a source folder of llama.cpp, or says why it is no such folder.
for file in CMakeLists.txt include/ggml.h include/ggml-backend.h \
    src/ggml-impl.h src/ggml-backend-impl.h src/ggml-common.h; do
    if [ ! -f "$1/ggml/$file" ]; then
        echo "$1 is not llama.cpp's source folder: it has no ggml/$file" >&2
        exit 1
    fi
done
part() {
    sed -n "s/^set(GGML_VERSION_$2 \([0-9]*\)).*/\1/p" "$1/ggml/CMakeLists.txt"
}
if ! echo "$(part "$1" MAJOR).$(part "$1" MINOR).$(part "$1" PATCH)" | grep -Ex '[0-9]+\.[0-9]+\.[0-9]+'; then
    echo "$1/ggml/CMakeLists.txt does not give ggml's version" >&2
    exit 1
fi
