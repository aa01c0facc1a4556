# Reads `cuobjdump --dump-sass`, and names each kernel that could race with the one before it.
#
# Every thread must reach the wait, ACQBULK, which the compiler is free to move code around. Before it, none may
# write global memory, and only the kernels named below may read it. No kernel may have a non-coherent load
# (LDG.CONSTANT, from __ldg or `const __restrict__`): that tells the compiler that nothing writes the memory
# while the kernel lives, so it may be moved above the wait.

function fault(cause) {
    if (!said[kernel, cause]++) print kernel ": " cause
    status = 1
}

# Hexadecimal digits, padded so that they compare as strings.
function address(text) {
    gsub(/0x|[^0-9a-f]/, "", text)
    return substr("000000000000" text, length(text) + 1)
}

function may_read_early(opcode) {
    if (kernel ~ /[0-9](streamed|low_bit)_kernel/) return opcode ~ /^LDGSTS/ # Weights.
    return kernel ~ /[0-9]list_work_kernel/                                  # The batch.
}

function end_kernel() {
    if (kernel != "" && !waited) fault("it never waits")
}

$1 == "Function" {
    end_kernel()
    kernel = $3
    waited = 0
    furthest_jump = ""
}

$1 ~ /^\/\*[0-9a-f]+\*\/$/ {
    predicated = $2 ~ /^@/
    opcode = predicated ? $3 : $2
    if (opcode ~ /^LDG?\..*CONSTANT/) fault("it has a non-coherent load")
    if (waited) next
    if (opcode ~ /^ACQBULK/) {
        waited = 1
        if (predicated || furthest_jump > address($1)) fault("a thread can pass by its wait")
    } else if (opcode ~ /^(EXIT|RET|CALL|BRX|JMP|JMX)/) {
        fault("a thread can pass by its wait")
    } else if (opcode ~ /^BRA/ && match($0, /0x[0-9a-f]+ *;/)) {
        target = address(substr($0, RSTART, RLENGTH))
        if (target > furthest_jump) furthest_jump = target
    } else if (opcode ~ /^(STG?|ATOMG?|REDG?)(\.|$)/) {
        fault("it writes before its wait")
    } else if (opcode ~ /^(LDG?|LDGSTS)(\.|$)/ && !may_read_early(opcode)) {
        fault("it reads before its wait")
    }
}

END {
    end_kernel()
    if (kernel == "") fault("there is no machine code")
    exit status
}
