/* A step: the checks before it, and what its operations share. */
#include <stdarg.h>
#include <stdio.h>

#include "kernels/cpu/device.h"

static bool sampler_fits(const lks_sampler *sampler, const lks_step *step, uint32_t vocab) {
    if ((uint64_t)sampler->first_adjustment + sampler->n_adjustments > step->n_adjustments)
        return false;
    for (uint32_t i = 0; i < sampler->n_adjustments; i++)
        if (step->adjustments[sampler->first_adjustment + i].token >= vocab)
            return false;
    return (sampler->forced == LKS_NO_TOKEN || sampler->forced < vocab) &&
           sampler->n_top <= LKS_MAX_TOP_LOGPROBS && sampler->mask <= step->n_masks;
}

static bool check_step(const lks_device *device, const lks_step *step, lks_fault *fault) {
    const lks_limits *limits = &device->limits;
    if (!device->reserved || step->n_rows > limits->max_rows || step->n_outputs > limits->max_outputs)
        return lks_fault_set(fault, LKS_STATUS_FAULT,
                             "cpu: a step has %u rows and %u outputs, with room for %u and %u", step->n_rows,
                             step->n_outputs, limits->max_rows, limits->max_outputs);
    if (step->is_draft && limits->draft.vocab == 0)
        return lks_fault_set(fault, LKS_STATUS_FAULT,
                             "cpu: a step is a drafter's, but no room was reserved for one");
    const uint32_t vocab = lks_shape_of(limits, step->is_draft).vocab;
    for (uint32_t i = 0; i < step->n_outputs; i++) {
        if (step->output_rows[i] >= (step->n_rows ? step->n_rows : limits->max_rows))
            return lks_fault_set(fault, LKS_STATUS_FAULT,
                                 "cpu: output %u names row %u, which is not in the step", i,
                                 step->output_rows[i]);
        if (step->samplers && !sampler_fits(&step->samplers[i], step, vocab))
            return lks_fault_set(fault, LKS_STATUS_FAULT,
                                 "cpu: sampler %u is out of range for %u tokens and %u adjustments", i, vocab,
                                 step->n_adjustments);
    }
    return true;
}

static bool place_rows(lks_device *device, const lks_step *step, lks_fault *fault) {
    uint64_t n_rows = 0;
    for (uint32_t s = 0; s < step->n_spans; s++)
        n_rows += step->spans[s].n_rows;
    if (step->n_rows > 0 && n_rows != step->n_rows)
        return lks_fault_set(fault, LKS_STATUS_FAULT, "cpu: a step's spans do not add up to its %u rows",
                             step->n_rows);
    for (uint32_t s = 0, row = 0; row < step->n_rows; s++)
        for (uint32_t i = 0; i < step->spans[s].n_rows; i++)
            device->places[row++] = (lks_row_place){&step->spans[s], step->spans[s].position + i};
    return true;
}

bool lks_cpu_run(lks_device *device, const lks_step *step, lks_pass pass, void *model, lks_sample *samples,
                 lks_fault *fault) {
    if (!check_step(device, step, fault) || !place_rows(device, step, fault))
        return false;
    device->step = step;
    device->shape = lks_shape_of(&device->limits, step->is_draft);
    device->kernels = step->path.plain       ? device->plain_kernels
                      : step->path.no_avx512 ? device->avx2_kernels
                                             : device->fast_kernels;
    device->samples = samples;
    device->slots_checked = device->writers_checked = false;
    device->fault.status = LKS_STATUS_OK;
    pass(model, step);
    device->step = NULL;
    return !lks_cpu_failed(device) || lks_fault_set(fault, device->fault.status, "%s", device->fault.text);
}

bool lks_cpu_fail(lks_device *device, const char *format, ...) {
    if (lks_cpu_failed(device))
        return false;
    char text[sizeof device->fault.text];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    return lks_fault_set(&device->fault, LKS_STATUS_FAULT, "cpu: %s", text);
}

uint32_t lks_cpu_step_threads(const lks_device *device) {
    return device->step->path.threads ? device->step->path.threads : device->threads;
}

void lks_cpu_parallel(const lks_device *device, lks_loop loop) {
    uint32_t threads = lks_cpu_step_threads(device);
    loop.threads = loop.threads && loop.threads < threads ? loop.threads : threads;
    if (!lks_cpu_failed(device))
        lks_pool_run(device->pool, &loop);
}

bool lks_cpu_begin_operand(lks_device *device, uint32_t rows, uint32_t cols) {
    if (lks_cpu_failed(device))
        return false;
    if (cols > device->limits.max_cols)
        return lks_cpu_fail(device, "an operand has %u columns, with room for %u", cols,
                            device->limits.max_cols);
    device->operand_rows = rows;
    device->operand_cols = cols;
    device->int8[0].current = device->int8[1].current = false;
    return true;
}

bool lks_cpu_check_pages(lks_device *device, const lks_span *span, uint32_t first) {
    const size_t end = span->n_rows > 0 ? (size_t)span->position + span->n_rows : 0;
    for (size_t page = first / LKS_KV_PAGE_ROWS; page * LKS_KV_PAGE_ROWS < end; page++)
        if (span->pages[page] >= device->n_slots)
            return lks_cpu_fail(device, "a step names slot %u of %u", span->pages[page], device->n_slots);
    return true;
}
