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

# Hexadecimal digits without leading zeros.
function address(text) {
    gsub(/0x|[^0-9a-f]/, "", text)
    sub(/^0+/, "", text)
    return "at " text
}

# For sm_120, notes on scheduling may stand between it and the semicolon.
function target_of(branch) {
    sub(/;.*/, "", branch)
    return match(branch, /0x[0-9a-f]+/) ? address(substr(branch, RSTART, RLENGTH)) : ""
}

function may_read_early(opcode) {
    if (kernel ~ /grouped_product/) return 0                                 # Routing chooses its weights.
    if (kernel ~ /[0-9](streamed|wgmma)_kernel/) return opcode ~ /^LDGSTS/   # Weights.
    return kernel ~ /[0-9]list_work_kernel/                                  # The batch.
}

function reach(place) {
    if (!(place in opcodes)) fault("a thread can pass by its wait")
    else if (!reached[place]++) pending[++pending_count] = place
}

# Follows every path from the entry to a wait. Addresses do not tell what comes first: the code for a warp that
# has diverged lies at the kernel's end, and jumps back.
function follow_paths(    place, opcode) {
    split("", reached)
    reach(1)
    while (pending_count > 0) {
        place = pending[pending_count--]
        opcode = opcodes[place]
        if (opcode ~ /^ACQBULK/ && always[place]) continue
        if (opcode ~ /^(EXIT|RET|CALL|BRX|JMP|JMX)/) {
            fault("a thread can pass by its wait")
            continue
        }
        if (opcode ~ /^(STG?|ATOMG?|REDG?)(\.|$)/) fault("it writes before its wait")
        if (opcode ~ /^(LDG?|LDGSTS|UTMALDG)(\.|$)/ && !may_read_early(opcode)) fault("it reads before its wait")
        if (opcode ~ /^BRA/) reach(places[targets[place]])
        if (opcode != "BRA" || !always[place]) reach(place + 1)
    }
}

function end_kernel() {
    if (kernel == "") return
    if (waits) follow_paths()
    else fault("it never waits")
}

$1 == "Function" {
    end_kernel()
    kernel = $3
    count = waits = 0
    split("", opcodes)
    split("", places)
}

$1 ~ /^\/\*[0-9a-f]+\*\/$/ {
    predicated = $2 ~ /^@/
    opcodes[++count] = predicated ? $3 : $2
    places[address($1)] = count
    always[count] = !predicated && ($2 != "BRA" || $3 ~ /^0x/) # A branch may have its condition as an operand.
    if (opcodes[count] ~ /^BRA/) targets[count] = target_of($0)
    if (opcodes[count] ~ /^ACQBULK/) waits = 1
    if (opcodes[count] ~ /^LDG?\..*CONSTANT/) fault("it has a non-coherent load")
}

END {
    end_kernel()
    if (kernel == "") fault("there is no machine code")
    exit status
}
