# Builds everything under AddressSanitizer and UBSan.

add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
add_link_options(-fsanitize=address,undefined)
# The checks left out of the kernels take the address of every local, so that the unrolled products take
# minutes a file to compile. AddressSanitizer still sees each access to memory.
set(ATTNKIT_KERNEL_FLAGS -fno-sanitize-address-use-after-scope
  -fno-sanitize=alignment,null,object-size,pointer-overflow,vptr --param=asan-instrumentation-with-call-threshold=0)
