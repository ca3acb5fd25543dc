#!/bin/sh
# Fails if the shared library exports anything but the public interface.
set -eu
symbols=$(nm --dynamic --defined-only --demangle --format=just-symbols "$1")
! printf '%s\n' "$symbols" | grep -E -e '::(detail|cpu|python)::' -e '\(anonymous' || exit 1
! printf '%s\n' "$symbols" | grep -v -E '^((typeinfo|typeinfo name|vtable) for |unsigned long |void )?attnkit::'
