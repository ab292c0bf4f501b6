/* kernels/gpu/pages.cu: KV pages and checkpoints: the arena's with unified memory, or else a mirror, and
 * copies to and from it. Copying runs beside steps, so it leaves the device's stream and its noted error
 * alone. */
#include <stdlib.h>
#include <string.h>

#include <initializer_list>

#include "kernels/gpu/ops.cuh"

namespace lks {
namespace {

const slot_array &slots_of(const lks_device *device, const lks_page_move &move) {
    return move.is_checkpoint ? device->checkpoints : device->pages;
}

/* A layer range may have nothing in a page. */
void allocate_slots(lks_device *device, slot_array *slots, size_t bytes, uint32_t count) {
    *slots = {nullptr, bytes, count, nullptr};
    note(device, GPU(Malloc)(&slots->base, max(bytes * count, size_t{1})));
}

bool adopt_slots(slot_array *slots, void *arena, size_t bytes, uint32_t count, lks_fault *fault) {
    auto *reached = static_cast<uint8_t **>(calloc(count + 1, sizeof(uint8_t *)));
    if (!reached)
        return lks_fault_set(fault, LKS_STATUS_NO_MEMORY, "no host memory to track %u slots", count);
    *slots = {static_cast<uint8_t *>(arena), bytes, count, reached};
    return true;
}

void allocate_bounce(lks_device *device) {
    free_pinned(device->lane.bounce);
    device->lane.bounce = nullptr;
    size_t bytes = max(device->pages.bytes, device->checkpoints.bytes);
    note(device, allocate_pinned(&device->lane.bounce, max(bytes, size_t{1})));
}

gpu_error queue_copy(const lks_device *device, const lks_page_move &move, void *pinned, bool to_host) {
    const slot_array &slots = slots_of(device, move);
    GPU(Stream_t) stream = device->lane.stream;
    uint8_t *own = slot_address(device, slots, move.slot);
    return to_host ? GPU(MemcpyAsync)(pinned, own, slots.bytes, GPU(MemcpyDeviceToHost), stream)
                   : GPU(MemcpyAsync)(own, pinned, slots.bytes, GPU(MemcpyHostToDevice), stream);
}

/* The event sleeps where waiting for the stream would spin. */
gpu_error await_copies(const lks_device *device) {
    gpu_error error = GPU(EventRecord)(device->lane.done, device->lane.stream);
    return error == gpu_success ? GPU(EventSynchronize)(device->lane.done) : error;
}

/* The driver never sees the host address, which another thread may be pinning just now. */
gpu_error bounce(const lks_device *device, const lks_page_move &move, bool to_host) {
    size_t bytes = slots_of(device, move).bytes;
    if (bytes == 0)
        return gpu_success;
    if (!to_host)
        memcpy(device->lane.bounce, move.host, bytes);
    gpu_error error = queue_copy(device, move, device->lane.bounce, to_host);
    if (error == gpu_success)
        error = await_copies(device);
    if (error == gpu_success && to_host)
        memcpy(move.host, device->lane.bounce, bytes);
    return error;
}

} // namespace

bool attach_pages(lks_device *device, void *arena, size_t page_bytes, uint32_t n_slots, lks_fault *fault) {
    if (device->is_unified)
        return adopt_slots(&device->pages, arena, page_bytes, n_slots, fault);
    copy_lane &lane = device->lane;
    allocate_slots(device, &device->pages, page_bytes, n_slots);
    note(device, GPU(StreamCreateWithFlags)(&lane.stream, GPU(StreamNonBlocking)));
    note(device, GPU(EventCreateWithFlags)(&lane.done, GPU(EventBlockingSync) | GPU(EventDisableTiming)));
    allocate_bounce(device);
    return report(device, "allocating the KV cache", fault);
}

bool attach_state(lks_device *device, const lks_state_room *room, lks_fault *fault) {
    allocate_slots(device, &device->seats, room->seat_bytes, room->n_seats);
    if (device->is_unified)
        return report(device, "allocating seats", fault) &&
               adopt_slots(&device->checkpoints, room->arena, room->checkpoint_bytes, room->n_checkpoints,
                           fault);
    allocate_slots(device, &device->checkpoints, room->checkpoint_bytes, room->n_checkpoints);
    allocate_bounce(device);
    return report(device, "allocating seats and checkpoints", fault);
}

bool copy_pages(lks_device *device, const lks_page_move *moves, uint32_t n_moves, bool to_host,
                lks_fault *fault) {
    for (uint32_t i = 0; i < n_moves; i++)
        if (moves[i].slot >= slots_of(device, moves[i]).count)
            return lks_fault_set(fault, LKS_STATUS_FAULT, "KV slot %u is past the %u there are",
                                 moves[i].slot, slots_of(device, moves[i]).count);
    gpu_error error = GPU(SetDevice)(device->index);
    for (uint32_t i = 0; error == gpu_success && i < n_moves; i++)
        error = moves[i].is_pinned ? queue_copy(device, moves[i], moves[i].host, to_host)
                                   : bounce(device, moves[i], to_host);
    if (error == gpu_success)
        error = await_copies(device);
    return check(error, to_host ? "storing KV pages" : "loading KV pages", fault);
}

uint8_t *slot_address(const lks_device *device, const slot_array &slots, uint32_t slot) {
    if (slot >= slots.count)
        return nullptr;
    uint8_t *address = slots.base + slot * slots.bytes;
    if (!slots.reached)
        return address;
    if (!slots.reached[slot])
        slots.reached[slot] = device_address(device, address);
    return slots.reached[slot];
}

void close_pages(lks_device *device) {
    if (device->lane.stream)
        (void)GPU(StreamDestroy)(device->lane.stream);
    if (device->lane.done)
        (void)GPU(EventDestroy)(device->lane.done);
    free_pinned(device->lane.bounce);
    for (const slot_array &slots : {device->pages, device->checkpoints, device->seats})
        if (slots.reached)
            free(slots.reached);
        else
            (void)GPU(Free)(slots.base);
}

} // namespace lks
