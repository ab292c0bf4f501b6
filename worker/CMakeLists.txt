add_subdirectory(format)
add_subdirectory(model)
add_subdirectory(experts)
add_subdirectory(draft)

# The whole program but for its back end.
add_library(lks_worker OBJECT
  background.c batch.c hash_memo.c hasher.c main.c mirror.c pinner.c pulse.c runner.c session.c)
target_link_libraries(lks_worker PUBLIC lks_drafter lks_proto PkgConfig::XXHASH Threads::Threads)

foreach(backend cpu cuda hip)
  if(TARGET lks_backend_${backend})
    add_executable(lockstep-worker-${backend})
    target_link_libraries(lockstep-worker-${backend} PRIVATE lks_worker lks_backend_${backend})
  endif()
endforeach()
