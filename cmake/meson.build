# Meson's own cmake module would install these only where CMake is present.
libdir = get_option('libdir')
includedir = get_option('includedir')
if fs.is_absolute(libdir) or fs.is_absolute(includedir)
  headers = get_option('prefix') / includedir
else
  headers = '${_tilewright_libdir}'
  foreach folder : libdir.split('/')
    headers += folder in ['', '.'] ? '' : '/..'
  endforeach
  headers += '/' + includedir
endif

foreach name : ['tilewright-config.cmake', 'tilewright-config-version.cmake']
  configure_file(
    input: name + '.in',
    output: name,
    configuration: {
      'VERSION': meson.project_version(),
      'MAJOR': meson.project_version().split('.')[0],
      'SOVERSION': soversion,
      'HEADERS': headers,
    },
    install_dir: libdir / 'cmake' / 'tilewright',
  )
endforeach
