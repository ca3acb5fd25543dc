#!/bin/sh
# Fails if objects built for one instruction set define a function that other objects may define too. The
# linker keeps one copy for all callers, and an AVX-512 one would crash an older CPU.
set -eu
isa=$1
shift
symbols=$(nm --defined-only --demangle "$@")
! printf '%s\n' "$symbols" | grep -E '^[0-9a-f]+ [TW] ' | grep -v -e "cpu::$isa::" -e __clang_call_terminate
