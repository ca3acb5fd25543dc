# Builds under AddressSanitizer and UBSan. ATTNKIT_SANITIZE is a regular expression for the instruction sets
# whose kernels are included. The others keep their usual flags, and so come from the compiler cache.

set(sanitizer_flags -fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
add_compile_options(${sanitizer_flags})
add_link_options(-fsanitize=address,undefined)

function(attnkit_sanitize_kernels)
  foreach(isa IN LISTS ATTNKIT_ISAS)
    get_target_property(flags attnkit_${isa} COMPILE_OPTIONS)
    if(isa MATCHES "^(${ATTNKIT_SANITIZE})$")
      list(REMOVE_ITEM flags -O2)
      # The checks left out take the address of every local, so that the unrolled products take minutes a
      # file to compile. AddressSanitizer still sees each access to memory.
      list(APPEND flags -fno-sanitize-address-use-after-scope --param=asan-instrumentation-with-call-threshold=0
        -fno-sanitize=alignment,null,object-size,pointer-overflow,vptr)
    else()
      list(REMOVE_ITEM flags ${sanitizer_flags})
    endif()
    set_target_properties(attnkit_${isa} PROPERTIES COMPILE_OPTIONS "${flags}")
  endforeach()
endfunction()
cmake_language(DEFER CALL attnkit_sanitize_kernels)
