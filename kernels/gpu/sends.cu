/* kernels/gpu/sends.cu: copies experts to the device on a stream of their own. The GPU itself keeps a wave
 * behind its experts' sends, and a send behind the last wave that read its target. */
#include <iterator>

#include "kernels/gpu/ops.cuh"

namespace lks {
namespace {

GPU(Event_t) & event_of(ticket_ring &ring, lks_ticket ticket) {
    size_t size = std::size(ring.events);
    return ring.events[(ticket + size > ring.last ? ticket : ring.last + 1) % size];
}

/* A stream that has waited for a ticket has waited for all before it. */
void hold_back(lks_device *device, GPU(Stream_t) stream, ticket_ring &ring, lks_ticket until) {
    if (until > ring.awaited)
        note(device, GPU(StreamWaitEvent)(stream, event_of(ring, ring.awaited = until), 0));
}

lks_ticket issue(lks_device *device, ticket_ring &ring, GPU(Stream_t) stream) {
    GPU(Event_t) &event = event_of(ring, ++ring.last);
    if (!event)
        note(device, GPU(EventCreateWithFlags)(&event, GPU(EventDisableTiming)));
    note(device, GPU(EventRecord)(event, stream));
    return ring.last;
}

void close_ring(const ticket_ring &ring) {
    for (GPU(Event_t) event : ring.events)
        if (event)
            (void)GPU(EventDestroy)(event);
}

} // namespace

lks_ticket send(lks_device *device, void *target, const void *host, size_t bytes, lks_ticket after_wave) {
    if (!device->send_stream) {
        note(device, GPU(StreamSynchronize)(device->stream)); /* which allocates and clears the targets */
        note(device, GPU(StreamCreateWithFlags)(&device->send_stream, GPU(StreamNonBlocking)));
    }
    hold_back(device, device->send_stream, device->waves, after_wave);
    note(device, GPU(MemcpyAsync)(target, host, bytes, GPU(MemcpyHostToDevice), device->send_stream));
    return issue(device, device->sends, device->send_stream);
}

void await_send(lks_device *device, lks_ticket send) {
    note(device, GPU(EventSynchronize)(event_of(device->sends, send)));
}

void begin_wave(lks_device *device, lks_ticket after_send) {
    hold_back(device, device->stream, device->sends, after_send);
}

/* With unified memory the host itself refills an expert's slot, as soon as this returns. */
lks_ticket end_wave(lks_device *device) {
    if (device->is_unified)
        note(device, GPU(StreamSynchronize)(device->stream));
    return issue(device, device->waves, device->stream);
}

void close_sends(lks_device *device) {
    if (device->send_stream) {
        (void)GPU(StreamSynchronize)(device->send_stream);
        (void)GPU(StreamDestroy)(device->send_stream);
    }
    close_ring(device->sends);
    close_ring(device->waves);
}

} // namespace lks
