/* Runs kernels one after another, with sizes and addresses that are known only at the call.
 *
 * A program is an array of words: a Program, its formulas, and its steps. Integer registers start with the
 * call's arguments and the arena's address, and each formula fills the next one. A step is a Stage, its
 * patches, its tensors' addresses and its kernel's structure. A patch adds a register to one of those words,
 * in a copy, so that several threads may run one program. */
#include "vectors/vectors.h"

typedef struct {
    i64 arguments, formulas, steps;
    i64 longest_step; /* In words. */
    i64 arena_bytes;  /* The register that holds them. */
} Program;

enum { NUMBER, SUM, PRODUCT, QUOTIENT, LARGER };

typedef struct {
    i64 operation, a, b;
} Formula;

typedef i64 Kernel(const void *problem, const Call *call);

typedef struct {
    Kernel *kernel;
    i64 patches, tensors, problem_words;
} Stage;

typedef struct {
    i64 word, source;
} Patch;

#define KERNEL_BYTES_PER_THREAD (4 << 20)

static i64 evaluate(Formula formula, const i64 *registers) {
    if (formula.operation == NUMBER) return formula.a;
    const i64 a = registers[formula.a], b = registers[formula.b];
    switch (formula.operation) {
    case SUM: return a + b;
    case PRODUCT: return a * b;
    case QUOTIENT: return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
    default: return greater(a, b);
    }
}

/* It may ask for more workspace after some steps have run. No step writes to an input, so it can start anew.
 */
KERNEL(replay)(const Program *program, const Call *call) {
    i64 bytes = 0;
    reserve(&bytes, (program->arguments + 1 + program->formulas) * sizeof(i64));
    const i64 call_at = reserve(&bytes, sizeof(Call) + program->longest_step * sizeof(i64));
    if (bytes > call->workspace_bytes) return bytes;

    i64 *registers = (i64 *)call->workspace, filled = program->arguments;
    memcpy(registers, call->tensors, filled * sizeof(i64));
    registers[filled++] = (i64)(intptr_t)(call->workspace + bytes);
    const Formula *formulas = (const Formula *)(program + 1);
    for (i64 i = 0; i < program->formulas; i++) registers[filled++] = evaluate(formulas[i], registers);
    reserve(&bytes, registers[program->arena_bytes]);
    const i64 usual_bytes = bytes + call->threads * KERNEL_BYTES_PER_THREAD;
    /* With room to spare, since sizes often grow a little at each call. */
    if (usual_bytes > call->workspace_bytes) return usual_bytes + bytes / 8;

    Call *inner = (Call *)(call->workspace + call_at);
    memcpy(inner, call, sizeof(Call));
    inner->workspace += bytes, inner->workspace_bytes -= bytes;
    i64 *words = (i64 *)inner->tensors;
    const Stage *stage = (const Stage *)(formulas + program->formulas);
    for (i64 step = 0; step < program->steps; step++) {
        const Patch *patches = (const Patch *)(stage + 1);
        const i64 *given = (const i64 *)(patches + stage->patches),
                  count = stage->tensors + stage->problem_words;
        memcpy(words, given, count * sizeof(i64));
        for (i64 i = 0; i < stage->patches; i++) words[patches[i].word] += registers[patches[i].source];
        const i64 needed = stage->kernel(words + stage->tensors, inner);
        if (needed) return needed == GAVE_UP ? GAVE_UP : bytes + needed;
        stage = (const Stage *)(given + count);
    }
    return 0;
}
