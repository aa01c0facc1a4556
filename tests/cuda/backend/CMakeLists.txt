# What is special to the CUDA back end. tests/kernels checks what all back ends share.

# Each of these tests starts with the self-test, which is slow under TSan. The conformance suite runs it
# there once, and with it every kernel that they use.
if(LOCKSTEP_SANITIZE MATCHES thread)
    return()
endif()

foreach(name self_test start host attention matmul codes experts)
    add_emulator_test(test_cuda_${name} test_${name}.c lockstep_cuda_emulated)
endforeach()
target_link_options(test_cuda_start PRIVATE LINKER:--wrap=cuda_self_test)
